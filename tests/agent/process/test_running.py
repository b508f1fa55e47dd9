import json
import os
import sys
from contextlib import suppress

import pytest

from gpudeck.models.agent import Claim
from tests.support.agent import wait_for
from tests.support.waiting import until


def env_of(broker, **fields):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    return json.loads(broker.output(broker.assign(sys.executable, "-Sc", show, **fields)))


def test_arguments_arrive_as_typed(shared_broker):
    key = shared_broker.assign("printf", "%s|", "a b", "$HOME", "")
    assert shared_broker.output(key) == "a b|$HOME||"
    assert (shared_broker.end(key).exit_code, shared_broker.end(key).reason) == (0, None)
    assert {"spawn", "first output"} <= shared_broker.seen[key].timings_ms.keys()


def test_an_acknowledged_attempt_leaves_nothing(shared_broker):
    key = shared_broker.sh('echo "$TMPDIR:$PWD:$GPUDECK_CHECKPOINT_DIR"; touch "$TMPDIR/scratch"')
    folders = shared_broker.output(key).strip().split(":")
    until(lambda: not shared_broker.agent.folder(key).exists())
    assert len(folders) == 3
    until(lambda: not any(map(os.path.exists, folders)))


def test_an_outside_process_cannot_write_to_the_next_jobs_folders(broker, start_agent, tmp_path):
    start_agent()
    folders = '"$TMPDIR" "$GPUDECK_CHECKPOINT_DIR"'
    first = broker.sh(f"printf '%s\\n' {folders}; sleep 0.1; {wait_for(tmp_path / 'end')}")
    paths = until(lambda: broker.logs[first].decode().split())
    held = [os.open(path, os.O_RDONLY) for path in paths]
    (tmp_path / "end").touch()
    until(lambda: not any(map(os.path.exists, paths)))
    for fd in held:
        with suppress(FileNotFoundError):
            os.mkdir("stray", dir_fd=fd)
        os.close(fd)
    assert broker.output(broker.sh(f"find {folders} -mindepth 1")) == ""


def test_each_job_of_a_burst_finds_its_folders_as_new_and_none_is_left(broker, start_agent):
    agent = start_agent()
    folders = '"$TMPDIR" "$GPUDECK_CHECKPOINT_DIR"'
    show = f"ls -ld {folders} | cut -c1-10; find {folders} -mindepth 1"
    uses = [":", ":", f"chmod 755 {folders}", ":", 'touch "$TMPDIR/a" "$GPUDECK_CHECKPOINT_DIR/a"']
    for use in uses * 2:
        key = broker.sh(f"{show}; {use}")
        assert broker.output(key) == "drwx------\n" * 2
        assert broker.end(key).checkpointed == use.startswith("touch")
    until(lambda: sorted(os.listdir(agent.state / "checkpoints")) == ["10.b", "5.b"])
    until(lambda: not os.listdir(agent.home / "tmp"))


def test_the_next_attempt_keeps_the_folders_that_the_last_left_empty(shared_broker, tmp_path):
    agent = shared_broker.agent
    first = shared_broker.sh(wait_for(tmp_path / "end"), job=9876)
    shared_broker.started(first)
    # The agent finds the first attempt's end and the order for the second at the same moment.
    agent.freeze()
    try:
        (tmp_path / "end").touch()
        until(lambda: "ended_at" in (agent.folder(first) / "status").read_text())
        script = f'{wait_for(tmp_path / "go")}; touch a "$GPUDECK_CHECKPOINT_DIR/b"'
        second = shared_broker.sh(script, job=9876, attempt=1)
    finally:
        agent.thaw()
    until(lambda: not agent.folder(first).exists())
    (tmp_path / "go").touch()
    end = shared_broker.end(second)
    assert (end.exit_code, end.checkpointed, end.wrote_files) == (0, True, True)


def test_the_jobs_variables_override_the_agents(shared_broker):
    claim = Claim(gpus=1, gpu_indices=[1], cards=[shared_broker.beats[-1].reading.cards[1].uuid])
    given = {"FOO": "bär", "GPUDECK_JOB_ID": "forged", "CUDA_VISIBLE_DEVICES": "0"}
    env = env_of(shared_broker, job=9001, attempt=2, array_index=7, claim=claim, env=given)
    assert (
        env.items()
        >= {
            "FOO": "bär",
            "OF_THE_AGENT": "yes",
            "GPUDECK_JOB_ID": "9001",
            "GPUDECK_ATTEMPT": "2",
            "GPUDECK_ARRAY_INDEX": "7",
            "CUDA_VISIBLE_DEVICES": "1",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "PYTHONUNBUFFERED": "1",
        }.items()
    )
    assert "GPUDECK_TOKEN" not in env


def test_a_job_without_a_gpu_sees_none_and_its_own_choices_win(shared_broker):
    own = {"MASTER_PORT": "1234", "PYTHONUNBUFFERED": "", "TMPDIR": "/mine"}
    assert env_of(shared_broker, env=own).items() >= (own | {"CUDA_VISIBLE_DEVICES": ""}).items()


def test_each_job_can_bind_a_master_port_of_its_own(shared_broker, tmp_path):
    bind = "import os, socket as s; s.socket().bind(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
    script = f'{sys.executable} -Sc "{bind}" && echo $MASTER_PORT; {wait_for(tmp_path / "go")}'
    keys = [shared_broker.sh(script) for _ in range(3)]
    ports = {int(shared_broker.line(key)) for key in keys}
    (tmp_path / "go").touch()
    with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        low, high = map(int, file.read().split())
    assert len(ports) == 3
    assert not any(low <= port <= high for port in ports)


def test_the_program_is_found_on_the_jobs_own_path(shared_broker, tmp_path):
    (tmp_path / "python").write_text("echo of the venv")
    (tmp_path / "python").chmod(0o755)
    key = shared_broker.assign("python", env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert shared_broker.output(key) == "of the venv\n"


def test_a_tilde_is_the_agents_home(shared_broker):
    assert shared_broker.output(shared_broker.assign("pwd", cwd="~")).strip() == os.path.expanduser(
        "~"
    )


@pytest.mark.parametrize(
    ("cmd", "fields", "code", "reason", "words"),
    [
        (["sh", "-c", "exit 3"], {}, 3, None, ""),
        (["sh", "-c", "kill -SEGV $$"], {}, 139, "signal", "SIGSEGV"),
        (["sh", "-c", "echo CUDA out of memory; exit 1"], {}, 1, "cuda_out_of_memory", "GPU"),
        (["sh", "-c", "echo CUDA out of memory"], {}, 0, None, ""),
        (["no-such-program"], {}, 127, "program_missing", "no-such-program"),
        (["/etc/passwd"], {}, 126, "start_failed", "Permission denied"),
        (["true"], {"cwd": "/no/such"}, None, "folder_missing", "/no/such"),
        (["true"], {"stdin": "/no/such"}, None, "start_failed", "/no/such"),
        (["true"], {"env": {"A=B": "c"}}, None, "start_failed", "environment"),
        (["true"], {"image": "x"}, None, "program_missing", "Podman"),
        (["sleep", "99"], {"max_wall_s": 0.2}, 143, "wall_timeout", "0.2 s"),
        (["sleep", "99"], {"idle_timeout_s": 0.2}, 143, "idle_timeout", "nothing"),
    ],
)
def test_the_reason_for_an_end_is_named(shared_broker, cmd, fields, code, reason, words):
    end = shared_broker.end(shared_broker.assign(*cmd, **fields))
    assert (end.exit_code, end.reason) == (code, reason)
    assert words in (end.detail or "")


def test_streams_go_to_files_and_a_retry_adds_to_them(shared_broker, tmp_path):
    (tmp_path / "in").write_text("read\n")
    files = {"cwd": str(tmp_path), "stdin": "in", "stdout": "logs/out", "stderr": "logs/err"}
    for attempt in (0, 1):
        key = shared_broker.sh("cat; echo oh >&2", job=9002, attempt=attempt, **files)
        assert shared_broker.output(key) == ""
    assert (tmp_path / "logs/out").read_text() == "read\nread\n"
    assert (tmp_path / "logs/err").read_text() == "oh\noh\n"


def test_a_checkpoint_is_there_for_the_next_attempt(shared_broker):
    script = 'cd "$GPUDECK_CHECKPOINT_DIR"; echo $GPUDECK_ATTEMPT >> state; cat state'
    assert shared_broker.end(shared_broker.sh(script, job=9003)).checkpointed
    assert shared_broker.output(shared_broker.sh(script, job=9003, attempt=1)) == "0\n1\n"
    assert not shared_broker.end(shared_broker.assign("true")).checkpointed


def test_many_short_jobs_each_run_once(shared_broker, tmp_path):
    keys = [shared_broker.sh(f"echo $GPUDECK_JOB_ID | tee -a {tmp_path}/ran") for _ in range(40)]
    ids = [key.split(".")[0] for key in keys]
    assert [shared_broker.output(key).strip() for key in keys] == ids
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(ids)
