"""A job's way through the API."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpudeck import Job, JobRequest, Refused, Worker
from gpudeck.models.history import Event
from gpudeck.models.job import ArrayStatus, Attempt
from gpudeck.models.worker import Gpu
from tests.support.waiting import until


def submit(broker, *cmd, **fields):
    return broker.client.submit(JobRequest(cmd=list(cmd or ["train"]), **fields))


def test_a_plain_job_runs_and_leaves_four_events(broker):
    agent = broker.agent("a", [24])
    job = submit(broker, "train", "--lr", "0.1", vram_gb=7, env={"KEY": "secret"})
    assert (job.state, job.worker, job.gpu_indices) == ("assigned", "a", [0])
    assignment = agent.running(job.id)
    assert (assignment.cmd, assignment.env) == (["train", "--lr", "0.1"], {"KEY": "secret"})
    agent.finish(job.id, 0, "hello\n")
    done = broker.client.wait(job.id)
    assert (done.state, done.exit_code, done.env) == ("completed", 0, {"KEY": "***"})
    assert done.submitted_at <= done.started_at <= done.finished_at
    assert b"".join(broker.client.follow(job.id)) == b"hello\n"
    events = [event.event for event in broker.client.events(job_id=job.id)]
    assert events == ["job_submitted", "job_dispatched", "job_started", "job_completed"]


def test_each_view_has_exactly_the_fields_of_its_model(broker):
    agent = broker.agent("a", [24])
    broker.client.submit_array(JobRequest(cmd=["train", "{i}"], count=3, gpus=1))
    agent.finish(1)
    get = broker.http.get
    views = [
        *((Job, job) for job in get("/jobs").json()),
        (Job, get("/jobs/1").json()),
        (ArrayStatus, get("/arrays/1").json()),
        (Attempt, get("/jobs/1/attempts").json()[0]),
        (Event, get("/events").json()[0]),
        (Worker, get("/workers").json()[0]),
        (Gpu, get("/workers").json()[0]["gpus"][0]),
    ]
    for model, view in views:
        assert view.keys() == model.model_fields.keys()
        model.model_validate(view)


def test_six_shares_go_three_to_a_card(broker):
    broker.agent("a", [24])
    broker.agent("b", [24])
    places = [submit(broker, vram_gb=7).worker for _ in range(7)]
    assert sorted(places, key=str) == [None, "a", "a", "a", "b", "b", "b"]
    assert broker.client.job(7).wait_reason
    card = broker.client.workers()[0].gpus[0]
    assert (card.reserved_gb, card.free_gb, len(card.job_ids)) == (21, 2.5, 3)


def test_with_no_worker_a_job_is_queued_with_a_warning(broker):
    job = submit(broker)
    assert job.state == "queued"
    assert "No worker has joined yet" in job.warning
    broker.agent().running(job.id)


def test_a_dry_run_tells_every_fault_and_queues_nothing(broker):
    broker.agent("a", [24]).missing |= {"/nowhere", "nothing"}
    request = JobRequest(cmd=["nothing"], cwd="/nowhere", vram_gb=9999)
    answer = broker.client.preflight(request)
    assert not answer.ok
    assert {p.field for p in answer.validation.problems} == {"vram_gb", "cwd", "cmd"}
    with pytest.raises(Refused) as refusal:
        broker.client.submit(request)
    assert str(refusal.value) == " ".join(answer.validation.errors)
    assert broker.client.jobs().total == 0


def test_a_job_goes_to_the_host_that_has_its_folder(broker):
    broker.agent("a").missing.add("/data")
    broker.agent("b")
    assert broker.client.preflight(JobRequest(cmd=["x"], cwd="/data")).would_route_to == ["b"]
    assert {submit(broker, cwd="/data").worker for _ in range(3)} == {"b"}


def test_an_agent_that_does_not_answer_is_not_checked(broker):
    broker.agent("a", listen=False).beat()
    answer = broker.client.preflight(JobRequest(cmd=["train"]))
    assert answer.ok
    assert answer.hosts[0].files == "not checked"


def test_a_repeated_submit_makes_one_job_even_across_a_restart(broker):
    request = JobRequest(cmd=["train"])
    with ThreadPoolExecutor(8) as pool:
        jobs = list(
            pool.map(lambda _: broker.client.submit(request, idempotency_key="k"), range(8))
        )
    broker.restart()
    jobs.append(broker.client.submit(request, idempotency_key="k"))
    assert {job.id for job in jobs} == {1}
    assert broker.client.jobs().total == 1
    with pytest.raises(Refused, match="different request"):
        broker.client.submit(JobRequest(cmd=["other"]), idempotency_key="k")


def test_a_repeat_gets_the_first_answer_though_the_job_has_moved_on(broker):
    agent, request = broker.agent(), JobRequest(cmd=["train"])
    first = broker.client.submit(request, idempotency_key="k")
    agent.finish(first.id)
    assert broker.client.submit(request, idempotency_key="k") == first


def test_a_member_shows_its_own_command_and_values(broker):
    sweep = [{"key": "lr", "values": [0.1, 0.01]}]
    made = broker.client.submit_array(JobRequest(cmd=["t", "{lr}"], name="r{i}", sweep=sweep))
    assert (made.array_id, made.count, made.job_ids) == (1, 2, [1, 2])
    last = broker.client.job(2)
    assert (last.cmd, last.name, last.sweep[0].values) == (["t", "0.01"], "r1", ["0.01"])


def test_an_array_of_one_answers_as_a_job_too(broker):
    answer = broker.http.post("/submit", json={"cmd": ["t", "{i}"], "count": 1}).json()
    assert (answer["id"], answer["cmd"], answer["job_ids"]) == (1, ["t", "0"], [1])


def test_a_large_array_is_stored_whole_and_cancelled(broker):
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(broker.client.submit_array, JobRequest(cmd=["t"], count=12_000))
        while not submitting.done():
            assert broker.http.get("/jobs?limit=1").headers["X-Total-Count"] in ("0", "12000")
    broker.restart()
    assert broker.client.array(1).states == {"queued": 12_000}
    assert len(broker.client.bulk("cancel", ["A1"]).job_ids) == 12_000
    assert broker.client.wait_array(1).states == {"cancelled": 12_000}
    assert broker.client.job(12_000).state == broker.client.job(1).state == "cancelled"


@pytest.mark.parametrize("restart", [False, True])
def test_a_list_filters_pages_and_counts(broker, restart):
    agent = broker.agent("a", cpus=1)
    for project in ("Vision", "vision", None, None):
        submit(broker, project=project)
    agent.finish(1, 3)
    if restart:
        broker.restart()

    def page(**wanted):
        found = broker.client.jobs(**wanted)
        return [job.id for job in found.jobs], found.total

    assert page() == ([4, 3, 2, 1], 4)
    assert page(limit=2, offset=1) == ([3, 2], 4)
    assert page(states=["queued", "failed"]) == ([4, 3, 1], 3)
    assert page(project="VISION", states=["failed"]) == ([1], 1)
    assert page(before_id=3, limit=1) == ([2], 2)
    assert page(array_id=9) == ([], 0)
    assert broker.client.jobs().jobs[0].project is None


def test_etas_come_from_history_and_the_forecast(broker):
    agent = broker.agent("a", cpus=4)
    for _ in range(3):
        job = submit(broker)
        agent.running(job.id)
        broker.clock_offset_s += 400
        agent.finish(job.id)
    last = [submit(broker) for _ in range(8)][-1]
    assert last.eta_p50_s == pytest.approx(400, rel=0.1)
    until(lambda: 300 < (broker.client.job(last.id).eta_start_p50_s or 0) < 500)
    assert broker.client.outlooks([last.id]).drains_in_s == pytest.approx(800, rel=0.2)


def test_why_names_what_holds_each_card(broker):
    broker.agent("a", [24])
    first, second = submit(broker, gpus=1), submit(broker, gpus=1)
    why = broker.client.why(second.id)
    assert f"job {first.id}" in why.hosts[0].cards[0].text
    assert broker.client.why(first.id).hosts == []


def test_timings_cover_each_stage_and_outlast_a_restart(broker):
    agent = broker.agent()
    job = submit(broker, files={"a.txt": "text"})
    agent.held[agent.running(job.id).key].timings_ms = {"stage files": 2, "spawn": 1}
    agent.finish(job.id)
    broker.restart()
    tree = {t.name: [child.name for child in t.children] for t in broker.client.timings(job.id)}
    assert tree == {
        "submit": [
            *("validate", "resolve settings", "store files", "probe hosts"),
            *("match", "commit", "forecast"),
        ],
        "start": ["queue wait", "dispatch", "stage files", "spawn"],
        "run": [],
    }


def test_inline_files_become_a_manifest_and_are_never_shown(broker):
    agent = broker.agent()
    job = submit(broker, "./run.sh", files={"run.sh": "#!/bin/sh\necho private"})
    assert job.files == {"run.sh": "***"}
    again = broker.client.rerun(job.id, name="again")
    digests = {agent.running(job_id).manifest for job_id in (job.id, again.id)}
    [file] = json.loads(broker.http.get(f"/blobs/{digests.pop()}").content)["files"]
    assert not digests
    assert file["executable"]
    assert broker.http.get(f"/blobs/{file['digest']}").text == "#!/bin/sh\necho private"


def test_a_snapshot_that_was_not_uploaded_is_refused(broker):
    assert not broker.client.preflight(JobRequest(cmd=["t"], snapshot="0" * 64)).ok
    with pytest.raises(Refused, match="does not have the snapshot"):
        submit(broker, snapshot="0" * 64)


def test_a_delayed_start_and_a_scheduling_timeout_come_by_themselves(broker):
    broker.agent("a", cpus=1)
    late = submit(broker, not_before="1h")
    assert late.state == "queued"
    broker.clock_offset_s += 3601
    until(lambda: broker.client.job(late.id).state == "running")
    impatient = submit(broker, scheduling_timeout_s=60)
    broker.clock_offset_s += 61
    assert broker.client.wait(impatient.id).state == "scheduling_timeout"


def test_dependants_are_those_that_wait_and_then_those_that_were_cancelled(broker):
    def dependants(job_id, **options):
        page = broker.client.dependants(job_id, **options)
        return [job.id for job in page.jobs], page.total

    broker.client.submit_array(JobRequest(cmd=["parent"], count=2))
    for parents in ([1], ["A1"], [1, "A1"], [3]):
        broker.client.submit(JobRequest(cmd=["child"], depends_on=parents))
    assert (dependants(1), dependants(2, limit=1)) == (([5, 4, 3], 3), ([5], 2))
    broker.client.cancel(1)
    assert (dependants(1), dependants(2)) == (([6, 5, 4, 3], 4), ([], 0))


def test_a_time_limit_next_to_zero_breaks_no_estimate(broker):
    agent = broker.agent()
    agent.finish(broker.client.submit(JobRequest(cmd=["train"], max_wall_s=10**8)).id)
    assert broker.client.submit(JobRequest(cmd=["train"], max_wall_s=1e-320)).eta_p90_s == 0


def test_a_hosts_jobs_include_those_that_run_a_later_rank_there(broker):
    for name in "abc":
        broker.agent(name, address="127.0.0.1")
    job = submit(broker, nodes=2)
    listed = {name for name in "abc" if broker.client.jobs(worker=name).total == 1}
    assert listed == {task.worker for task in job.tasks}
    assert len(listed) == 2
    broker.client.cancel(job.id)
    broker.client.wait(job.id)
    assert {name for name in "abc" if broker.client.jobs(worker=name).total == 1} == listed
    assert not any(broker.client.jobs(worker=name, owner="nobody").total for name in listed)


def test_an_interactive_job_cannot_be_stopped_on_nan_as_its_screen_is_not_read(broker):
    broker.agent(features=["interactive", "stop_on_nan"])
    with pytest.raises(Refused, match="interactive job is not scanned"):
        submit(broker, interactive=True, stop_on_nan=True)
