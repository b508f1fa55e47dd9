"""Makes a job of a process that was started outside the queue."""

from gpudeck import limits
from gpudeck.errors import Refused
from gpudeck.wire.agent import Claim, FoundProcess
from gpudeck.wire.request import JobRequest
from gpudeck.wire.worker import Adopt
from gpudeck_broker.core import attempts, submission
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Job, Spec
from gpudeck_broker.core.scheduling import Placement
from gpudeck_broker.core.workers import find_worker

_MOST_WORDS, _WORD_CHARS = 200, 1000


def adopt(cluster: Cluster, wish: Adopt, process: FoundProcess, owner: str) -> Job:
    """It gets whole cards: nobody knows how far its memory will grow."""
    worker = find_worker(cluster, wish.host)
    for attempt in worker.attempts.values():
        if wish.pid in (attempt.pid, attempt.job.spec.adopt_pid):
            raise Refused(f"Process {wish.pid} on {wish.host} is job {attempt.job.id}.", 409)
    cards = [card for card in worker.reading.cards if card.uuid in process.cards]
    request = JobRequest(
        cmd=_command(process, wish.pid),
        cwd=process.cwd[: limits.PATH_CHARS] if process.cwd and process.cwd[0] == "/" else None,
        name=wish.name,
        project=wish.project,
        gpus=len(cards) or None,
        host_pin=wish.host,
        submitted_via="adopt",
    )
    given = frozenset({"cmd", "cwd", "name", "project", "gpus", "host_pin"})
    spec = Spec(0, "", owner, request, given, adopt_pid=wish.pid)
    [job] = submission.submit(cluster, Draft(spec, [None], is_array=False))
    claim = Claim(
        gpus=len(cards),
        cards=[card.uuid for card in cards],
        gpu_indices=[card.index for card in cards],
        exclusive=bool(cards),
        cpus=request.cpus,
    )
    model, total_gb = cards[0].model if cards else None, sum(c.total_gb or 0 for c in cards)
    attempts.dispatch(cluster, job, Placement(wish.host, claim, model, len(cards), total_gb))
    return job


def _command(process: FoundProcess, pid: int) -> list[str]:
    """It is only shown, so it is cut to what any request may hold."""
    words = [word[:_WORD_CHARS] for word in process.cmd[:_MOST_WORDS]]
    return words if words and words[0].strip() else [f"process {pid}"]
