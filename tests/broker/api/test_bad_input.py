"""Bad input gets a 4xx and a sentence that names the cause."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from gpudeck import JobRequest
from tests.support.broker import ThreadBroker


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with ThreadBroker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


def job(**fields):
    return json.dumps({"cmd": ["x"], **fields})


HUGE_SWEEP = [{"key": key, "values": list(range(1000))} for key in "abcdef"]
BODIES = {
    "did you mean 'vram_gb'": job(vram=4),
    "cmd is required": "",
    "not valid JSON": "{'cmd': 1}",
    "UTF-8": b'{"cmd": ["\xff"]}',
    "object of named fields": "[1]",
    "NaN": job(vram_gb=float("nan")),
    "out of range": '{"cmd": ["x"], "cpus": 1e999}',
    "greater than or equal to 0": job(gpus=-1),
    "less than or equal to 1024": job(gpus=10**30),
    "is not a size": job(vram_gb="lots"),
    "NUL": job(name="a\0b"),
    "'env' holds a NUL": job(env={"A\0": "b"}),
    "surrogate": job(name="\ud800"),
    "lone surrogate": job(name="\udc00 and more"),
    "nested": '{"cmd": ' + "[" * 40 + "]" * 40 + "}",
    "32 deep": "[" * 100_000,
    "the most is 100,000": job(sweep=HUGE_SWEEP),
    "too large": job(env={"A": "x" * 200_000}),
    "at most 32 MiB": b" " * (33 * 2**20),
    "inside the job's folder": job(files={"../x": ""}),
    "both a file and a folder": job(files={"a": "", "a/b": ""}),
    "no such job": job(depends_on=[77]),
    "depend on at most 10,000 jobs": job(depends_on=["1-999999999"]),
}


@pytest.mark.parametrize("cause", BODIES)
def test_a_bad_submit(broker, cause):
    response = broker.http.post("/submit", content=BODIES[cause])
    assert 400 <= response.status_code < 500
    assert cause in response.json()["detail"]
    assert broker.client.jobs().total == 0


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/jobs/7", "no job 7"),
        ("/jobs/seven", "not an id"),
        (f"/jobs/{10**30}/log", "not an id"),
        ("/arrays/7", "no array A7"),
        ("/jobs?limit=10001", "limit must be less than or equal to 10000"),
        ("/jobs?offset=-1", "offset"),
        ("/jobs?state_filter=runing", "did you mean 'running'"),
        ("/jobs?project=%00", "NUL"),
        ("/jobs/1?wait_s=nan", "wait_s"),
        ("/events?since=yesterweek", "is not a time"),
        ("/blobs/..%2F..%2Fadmin.token", "no route"),
        ("/nothing", "/openapi.json"),
        ("/submit", "another method"),
    ],
)
def test_a_bad_read(broker, path, cause):
    response = broker.http.get(path)
    assert 400 <= response.status_code < 500
    assert cause in response.json()["detail"]
    assert "X-Gpudeck-Version" in response.headers


@pytest.mark.parametrize(
    "query",
    ["limit=", "limit=007", "warnings_only=yes", "state_filter=Queued&state_filter=failed", "x=1"],
)
def test_a_query_may_be_spelled_loosely(broker, query):
    assert broker.http.get(f"/jobs?{query}").json() == []


def test_each_bad_query_parameter_is_a_problem_of_its_own(broker):
    response = broker.http.get("/jobs?limit=many&offset=-1")
    assert response.status_code == 422
    assert [problem["field"] for problem in response.json()["problems"]] == ["limit", "offset"]


def test_a_blob_must_match_its_digest(broker):
    response = broker.http.put(f"/blobs/{'0' * 64}", content=b"other")
    assert "does not match" in response.json()["detail"]
    assert broker.client.missing_blobs(["0" * 64]) == ["0" * 64]


def test_the_queue_and_the_streams_have_limits(tmp_path):
    with ThreadBroker(tmp_path, "[broker]\nmax_queued_jobs = 5\nmax_streams = 1") as broker:
        assert "max_queued_jobs" in broker.http.post("/submit", content=job(count=6)).text
        with broker.http.stream("GET", "/stream") as stream:
            lines = stream.iter_lines()
            next(lines)
            assert "max_streams" in broker.http.get("/stream").json()["detail"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_server_error(tmp_path):
    with ThreadBroker(tmp_path) as broker:
        agent = broker.agent("a", [24])
        broker.client.submit_array(JobRequest(cmd=["x"], count=3, gpus=1))
        agent.finish(1, output="text")
        schema = schemathesis.openapi.from_dict(broker.http.get("/openapi.json").json())
        # These stay open by design; their own tests cover them.
        endless = schema.exclude(path_regex="^/stream|^/wait/|/files$")
        operations = [result.ok() for result in endless.get_all_operations()]
        assert len(operations) > 35
        for operation in operations:
            fuzz(broker, operation)


def fuzz(broker, operation):
    modes = list(schemathesis.GenerationMode)
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)

    @settings(
        max_examples=120 if operation.path == "/submit" else 25,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.sampled_from([None, 1, 2]))
    def check(case, real_id):
        for name in {"job_id", "array_id"} & set(case.path_parameters or ()) if real_id else ():
            case.path_parameters[name] = real_id
        for fields in (case.query, case.body):
            if isinstance(fields, dict):
                fields.pop("wait_s", None)
        case.call_and_validate(
            base_url=broker.url,
            headers={"Authorization": f"Bearer {broker.token}"},
            checks=[not_a_server_error, response_schema_conformance],
        )

    check()
