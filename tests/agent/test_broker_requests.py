import errno
import os
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from gpudeck.models.agent import Fetch, Orders, Probe
from gpudeck_agent.broker_requests import BrokerRequests
from tests.support.waiting import until


class BrokenDisk:
    """Stands for the probes' responder and the jobs' storage. Fails with each error in turn."""

    def __init__(self, *codes):
        self.codes = list(codes)

    def answer(self, _):
        code = self.codes.pop(0)
        raise OSError(code, os.strerror(code))

    of = answer


def requests_on(disk):
    answers = SimpleQueue()
    client = SimpleNamespace(refuse_fetch=lambda *answer: answers.put(answer))
    return BrokerRequests(client, None, disk, disk, answers.put), answers


@pytest.mark.parametrize(
    "unanswered",
    [(errno.EMFILE, {"measure": True}), (errno.EIO, {})],
    ids=["a shortage may pass", "the preflight needs no answer"],
)
def test_a_probe_for_a_transfer_is_answered_with_its_error(unanswered):
    code, fields = unanswered
    disk = BrokenDisk(code, errno.EIO)
    requests, answers = requests_on(disk)
    requests.handle(Orders(probes=[Probe(id="1", job_key="1.a", **fields)]))
    until(lambda: len(disk.codes) == 1)
    requests.handle(Orders(probes=[Probe(id="2", job_key="1.a", measure=True)]))
    answer = answers.get(timeout=30)
    assert (answer.id, answer.refusal) == ("2", "The host cannot answer: Input/output error.")


def test_a_fetch_is_refused_with_its_error():
    requests, answers = requests_on(BrokenDisk(errno.EIO))
    requests.handle(Orders(fetches=[Fetch(id="1", job_key="1.a")]))
    cause = "The job's host cannot read the files: Input/output error."
    assert answers.get(timeout=30) == ("1", cause)
