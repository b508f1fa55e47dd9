"""How a person's Unix account gets from their token to the agent."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpudeck import JobRequest
from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection
from gpudeck.errors import Refused
from gpudeck.models.agent import Orders, Report
from gpudeck_agent.supervisor.privileges import AccountRefused, find_account
from gpudeck_cli import doctor

REQUEST = JobRequest(cmd=["true"])


@pytest.fixture
def bo(broker):
    token = broker.client.create_token("bo", account="bsmith").secret
    with client_of(Connection((broker.url,), token)) as client:
        yield client


def answer_probe(agent, **result):
    """Wait for the agent's next probe, answer it, and return it."""

    def report(serial, **fields):
        body = Report(**agent.identity, serial=serial, **fields).model_dump_json()
        return Orders.model_validate_json(agent.http.post("/agent/v1/next-job", content=body).text)

    [probe] = report(1, wait_s=30).probes
    report(2, probe_results=[{"id": probe.id, **result}])
    return probe


def test_the_account_is_the_name_unless_given_and_a_new_secret_keeps_it(broker, bo):
    broker.client.create_token("ana")
    broker.client.create_token("wall", "viewer")
    broker.client.create_token("bo", replace=True)
    accounts = {token.name: token.account for token in broker.client.tokens()}
    assert accounts == {"ana": "ana", "bo": "bsmith", "wall": None}


@pytest.mark.parametrize(
    ("role", "account", "said"),
    [
        ("user", "root", "No job may run as root"),
        ("agent", "ana", "cannot submit jobs"),
        ("user", "../x", "account"),
    ],
)
def test_an_account_that_cannot_be_is_refused(broker, role, account, said):
    with pytest.raises(Refused, match=said):
        broker.client.create_token("x", role, account=account)


def test_a_job_keeps_its_account_when_an_admin_reruns_it_after_the_token_is_gone(broker, bo):
    job = bo.submit(REQUEST)
    bo.cancel(job.id)
    broker.client.revoke_token("bo")
    again = broker.client.rerun(job.id)
    assert broker.agent("a").running(again.id).account == "bsmith"


def test_the_preflight_names_the_hosts_that_lack_the_account_and_the_job_avoids_them(broker, bo):
    agents = [broker.agent(name, listen=False, run_as_owner=True) for name in ("a", "b")]
    for agent in agents:
        agent.beat()
    with ThreadPoolExecutor() as pool:
        lacks = pool.submit(answer_probe, agents[0], account_flaw="the account does not exist")
        pool.submit(answer_probe, agents[1])
        job = bo.submit(REQUEST)
    assert lacks.result().account == "bsmith"
    assert job.warning == "The account does not exist on a, so the job will run elsewhere."
    assert broker.client.job(job.id).worker == "b"


def refusal_of(login):
    with pytest.raises(AccountRefused) as refusal:
        find_account(login)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "statuses"),
    [
        ({"account_flaw": refusal_of("no-such-account")}, ["fault"]),
        ({"account_flaw": refusal_of("root")}, ["fault"]),
        ({"folder_found": False, "folder_denied_to": "bsmith"}, ["fault"]),
        ({"folder_found": False}, []),
    ],
)
def test_doctor_knows_the_preflights_words_for_denied_access(broker, bo, answer, statuses):
    agent = broker.agent("a", listen=False, run_as_owner=True)
    agent.beat()
    with ThreadPoolExecutor() as pool:
        pool.submit(answer_probe, agent, **answer)
        assert [finding.status for finding in doctor.check_access(bo)] == statuses


@pytest.mark.parametrize("user", ["ana", "bo", None])
def test_a_user_cannot_adopt_another_accounts_process(broker, bo, user):
    agent = broker.agent("a", listen=False)
    agent.beat()
    with ThreadPoolExecutor() as pool, pytest.raises(Refused, match="your account, bsmith"):
        pool.submit(answer_probe, agent, process={"cmd": ["train", "--key=1"], "user": user})
        bo.adopt("a", 4242)
    assert not broker.client.jobs().total
