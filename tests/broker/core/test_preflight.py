"""The errors, warnings and predictions that a request gets before it is queued."""

import pytest

from gpudeck.models.agent import ProbeResult
from gpudeck_broker.core import preflight

FOUND = ProbeResult(id="", folder_found=True, program_found=True)
NO_FOLDER = ProbeResult(id="", folder_found=False, program_found=True)
NOTHING = ProbeResult(id="", folder_found=False, program_found=False)


@pytest.fixture
def hosts(sim):
    sim.add_host("alpha", [24], tags=["nvlink"])
    sim.add_host("beta", [24, 48])


def fields(answer):
    return [problem.field for problem in answer.validation.problems]


def test_with_no_worker_a_job_is_queued_with_a_warning(sim):
    job = sim.submit(gpus=8)
    assert "No worker has joined yet" in job.warning
    assert sim.wait_reason(job) == "no worker has joined yet"


def test_a_dry_run_answers_for_each_host_and_changes_nothing(sim, hosts):
    sim.add_host("gamma")
    sim.submit(gpus=1, host_pin="alpha")
    answer = sim.dry_run(vram_gb=16, env={"KEY": "secret"})
    assert [(v.host, v.verdict, v.files) for v in answer.hosts] == [
        ("beta", "now", "not checked"),
        ("alpha", "wait", "not checked"),
        ("gamma", "never", None),
    ]
    assert answer.would_route_to == ["alpha", "beta"]
    assert "secret" not in answer.model_dump_json()
    assert not sim.cluster.changes
    job = sim.submit(vram_gb=16)
    assert (job.id, job.worker, [*job.gpu_indices]) == (2, "beta", answer.gpu_indices)


def test_every_fault_is_reported_at_once(sim, hosts):
    answer = sim.dry_run(vram_gb=9999, cwd="/nowhere", answers={"alpha": NOTHING, "beta": NOTHING})
    assert (answer.ok, fields(answer)) == (False, ["vram_gb", "cwd", "cmd"])
    assert "/nowhere does not exist on alpha, beta" in answer.validation.errors[1]
    assert answer.validation.problems[1].offers[0].changes == {"cwd": None}


def test_offered_fixes_are_changes_to_the_request_and_name_no_flag(sim, hosts):
    answers = {"alpha": NOTHING, "beta": NOTHING}
    validation = sim.dry_run(cmd=["python x.py"], cwd="/nowhere", answers=answers).validation
    assert "--" not in " ".join(validation.errors)
    assert validation.problems[1].offers[0].changes == {"cmd": ["bash", "-c", "python x.py"]}


def test_a_job_runs_where_its_folder_is(sim, hosts):
    options = {"cwd": "/data", "gpus": 1, "answers": {"alpha": NO_FOLDER, "beta": FOUND}}
    assert sim.dry_run(**options).would_route_to == ["beta"]
    assert [job.worker for job in sim.submit_all(count=3, **options)] == ["beta", "beta", None]


def test_a_host_that_did_not_answer_may_have_the_folder(sim, hosts):
    assert sim.submit(cwd="/data", answers={"alpha": NO_FOLDER}).worker == "beta"


def test_a_missing_file_is_only_a_warning_for_a_job_that_waits(sim, hosts):
    for waits in ({"hold": True}, {"depends_on": [sim.submit().id]}):
        answer = sim.dry_run(cwd="/data", answers={"alpha": NOTHING, "beta": NOTHING}, **waits)
        assert (answer.ok, len(answer.validation.warnings)) == (True, 2)
        assert [verdict.verdict for verdict in answer.hosts] == ["wait", "wait"]


def test_a_host_without_the_active_environment_is_named_and_avoided(sim, hosts):
    paths = {"alpha": "/usr/bin/python", "beta": "/venv/bin/python"}
    answers = {host: FOUND.model_copy(update={"program_path": at}) for host, at in paths.items()}
    answer = sim.dry_run(cmd=["python"], env={"VIRTUAL_ENV": "/venv"}, answers=answers)
    assert answer.would_route_to == ["beta"]
    assert "missing on alpha" in answer.validation.warnings[0]


def test_agents_are_not_asked_about_what_differs_between_members(sim, hosts):
    draft = sim.draft(cmd=["./run{i}"], cwd="/data/{i}", count=2, gpus=2)
    [worker] = preflight.workers_to_probe(sim.cluster, draft)
    probe = preflight.build_probe(draft, worker)
    assert (worker.host, probe.cmd, probe.cwd) == ("beta", [], None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host_pin": "alhpa"}, "did you mean 'alpha'"),
        ({"requires": {"needs": ["nvlnk"]}}, "did you mean 'nvlink'"),
        ({"gpus": 2, "vram_gb": 40}, "beta has at most 48G, 24G"),
        ({"gpus": 3}, "No worker can run the job: needs 3 GPUs; alpha has 1; beta has 2."),
        ({"gpus": 1, "requires": {"gpu": False}}, "remove one of the two"),
        ({"retry_codes": [3], "fail_codes": [3]}, "Exit code 3 is in more than one of"),
        ({"count": 11, "max_queued": 10}, "its limit is 10"),
        ({"depends_on": ["1-20000"]}, "depend on at most 10,000 jobs"),
    ],
)
def test_a_refusal_names_its_cause(sim, hosts, options, words):
    assert words in " ".join(sim.draft(**options).messages("error"))


def test_a_pin_in_another_case_is_the_same_host(sim, hosts):
    assert sim.submit(host_pin="BETA").worker == "beta"


def test_force_queues_a_job_for_a_host_to_come(sim, hosts):
    job = sim.submit(gpus=4, force=True)
    assert "No worker can run the job" in job.warning
    sim.add_host("gamma", [24] * 4)
    assert job.worker == "gamma"


def test_a_waiting_job_gets_its_reason_and_times(sim, hosts):
    sim.run_once(100, gpus=2)
    sim.submit_all(count=2, gpus=2)
    answer = sim.dry_run(gpus=2)
    assert answer.wait_reason == "needs 2 whole GPUs; none is free"
    assert (answer.eta_start_p50_s, answer.eta_finish_p50_s) == (200, 300)


def test_auto_vram_takes_a_whole_card_first_and_then_what_was_needed(sim, hosts):
    first = sim.run_once(10, {"peak_vram_gb": 6}, vram_gb="auto")
    claims = [sim.assignments[0].claim, sim.submit(vram_gb="auto").live.task.claim]
    assert [(claim.exclusive, claim.vram_gb) for claim in claims] == [(True, 0), (False, 7)]
    assert first.state == "completed"


@pytest.mark.parametrize(("asked", "warned"), [(4, True), (8, False), (20, True)])
def test_a_request_far_from_the_known_peak_is_warned_of(sim, hosts, asked, warned):
    sim.run_once(10, {"peak_vram_gb": 6}, vram_gb=7)
    offers = [problem.offers[0].changes for problem in sim.draft(vram_gb=asked).problems]
    assert offers == [{"vram_gb": 7}] * warned


def test_an_unused_sweep_key_and_a_shared_output_file_are_warned_of(sim, hosts):
    answer = sim.dry_run(sweep=[{"key": "lr", "values": [1, 2]}], cwd="/data", stdout="out.txt")
    assert (answer.ok, fields(answer), answer.array_count) == (True, ["sweep", "stdout"], 2)


@pytest.mark.parametrize(("history", "start_s"), [(True, 200), (False, None)])
def test_a_job_that_a_reservation_keeps_out_is_told_so(sim, history, start_s):
    sim.add_host(cards=[24, 24])
    for gpus in (1, 2) * history:
        sim.run_once(100, gpus=gpus)
    sim.submit(gpus=1)
    wide = sim.submit(gpus=2)
    answer = sim.dry_run(cmd=["other"], gpus=1)
    assert answer.wait_reason == f"GPUs are reserved for job {wide.id}"
    assert answer.eta_start_p50_s == start_s
    earlier = sim.forecast()
    start = earlier.start_at(sim.submit(cmd=["other"], gpus=1))
    assert start == (start_s and sim.now + start_s)


@pytest.mark.parametrize(("priority", "start_s"), [(5, 900), (9, 50)])
def test_small_jobs_elsewhere_do_not_hide_a_wide_one_ahead(sim, priority, start_s):
    sim.add_host("big", [80] * 4)
    sim.add_host("small", [24])
    for name, run_s, gpus in (
        ("long", 600, 2),
        ("short", 50, 1),
        ("wide", 300, 4),
        ("tiny", 10, 1),
    ):
        sim.run_once(run_s, cmd=[name], gpus=gpus)
    sim.submit(cmd=["long"], gpus=2)
    sim.submit(cmd=["short"], gpus=1, vram_gb=70)
    sim.submit(cmd=["wide"], gpus=4, priority_delta=5)
    sim.submit_all(cmd=["tiny"], count=12, gpus=1)
    options = {"cmd": ["long"], "gpus": 2, "priority_delta": priority}
    foretold = sim.dry_run(**options).eta_start_p50_s
    job = sim.submit(**options)
    assert foretold == sim.forecast().start_at(job) - sim.now == start_s


@pytest.mark.parametrize("waits", [{}, {"hold": True}])
def test_a_script_avoids_a_host_without_the_active_environment(sim, hosts, waits):
    lacks = FOUND.model_copy(update={"missing_folders": ["/conda"]})
    options = {"cmd": ["bash", "run.sh"], "env": {"CONDA_PREFIX": "/conda"}, **waits}
    assert sim.dry_run(**options, answers={"alpha": lacks, "beta": FOUND}).would_route_to == [
        "beta"
    ]

    nowhere = sim.dry_run(**options, answers={"alpha": lacks, "beta": lacks})
    assert nowhere.would_route_to == ["alpha", "beta"]
    assert "another Python will be used" in nowhere.validation.warnings[0]


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("deepspeed --num_gpus 2 train.py", "--num_gpus"),
        (
            "uv run deepspeed --no_local_rank --master_port 1 --include=localhost:1 t.py",
            "--include",
        ),
        ("cd a && ds --num_nodes 2 train.py", "--num_nodes"),
        ("deepspeed --num_nodes=1 train.py --num_gpus 2", None),
        ("python train.py --deepspeed ds.json --num_gpus 2", None),
    ],
)
def test_deepspeed_flags_that_discard_the_jobs_cards_are_warned_of(sim, hosts, line, flag):
    for cmd in (line.split(), ["bash", "-c", line]):
        warnings = sim.draft(cmd=cmd, gpus=2).messages("warning")
        assert [text.split(",")[0] for text in warnings] == ([f"With {flag}"] if flag else [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cmd": ["bash", "-c", "train --lr '{lr}'; ls"]}, "no sweep, so {lr} stays"),
        ({"cmd": ["train", "{i}"]}, "not an array"),
        ({"cmd": ["a", "{seed}{sed}"], "sweep": [{"key": "seed", "values": [1]}]}, "mean 'seed'"),
        ({"cmd": ["sh", "-c", "a ${x}"], "sweep": [{"key": "x", "values": [1]}]}, "Nothing uses"),
        ({"cmd": ["sh", "./a"], "files": {"a": "#SBATCH -t 5\n"}}, "#SBATCH lines in ./a"),
        ({"cmd": ["python", "-c", "print(f'{x}')"]}, None),
        ({"cmd": ["bash", "-c", "curl -w %{http_code} ${url} | awk '{print}'"]}, None),
    ],
)
def test_text_that_will_not_take_effect_is_warned_of(sim, hosts, options, words):
    warnings = sim.draft(**options).messages("warning")
    assert [words in text for text in warnings] == ([True] if words else [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"warn_signal": "USR1"}, "no time limit"),
        ({"max_timeout_retries": 2}, "no time limit"),
        ({"warn_before_s": 5, "max_wall_s": 60}, "No warning signal is set"),
        ({"warn_signal": "USR1", "max_wall_s": 30}, "sent halfway through"),
        ({"warn_signal": "KILL", "max_wall_s": 600}, "No job can handle SIGKILL"),
    ],
)
def test_an_option_of_the_time_limit_that_cannot_work_is_pointed_out(sim, options, words):
    sim.add_host("a", features=["warn_signal"])
    [problem] = sim.draft(**options).problems
    assert words in problem.message


def test_an_agent_that_would_send_no_warning_signal_is_passed_over(sim):
    sim.add_host("old", features=[])
    [problem] = sim.draft(warn_signal="USR1", max_wall_s=600).problems
    assert "too old for warn_signal" in problem.message


@pytest.mark.parametrize(
    ("options", "needs"),
    [
        ({"gpus": 2}, "2 GPUs"),
        ({"gpus": 4, "exclusive": False}, "4 GPUs"),
        ({"gpus": 4, "exclusive": False, "vram_gb": 9}, "1.5 GPUs"),
    ],
)
def test_the_preflight_says_that_a_job_above_the_cap_can_never_start(sim, options, needs):
    sim.add_host(cards=[24] * 4)
    sim.cluster.scheduler.configure(sim.cluster.policy, {"vision": 1})
    draft = sim.draft(project="vision", **options)
    said = f"The job can never start: it needs {needs}, and project vision has a cap of 1."
    assert draft.job_warning().startswith(said)
    seen = preflight.dry_run_result(sim.cluster, draft, sim.forecast())
    assert (seen.would_route_to, seen.eta_start_p50_s) == ([], None)


def test_a_missing_jupyter_comes_with_the_way_to_get_it(sim, hosts):
    answer = sim.dry_run(cmd=["jupyter", "lab"], answers={"alpha": NOTHING, "beta": NOTHING})
    assert "pip install jupyterlab" in answer.validation.errors[-1]
