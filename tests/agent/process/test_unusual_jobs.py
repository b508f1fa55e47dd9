"""Jobs that do unusual things to themselves and to their surroundings."""

import os
import sys

import pytest

from tests.support.agent import is_alive
from tests.support.waiting import until

# Each process lives for a moment, so any list of them is out of date. It gives up after 20 s.
HOPPER = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.fork() and os._exit(0)
os.setsid()
until = time.monotonic() + 20
while time.monotonic() < until:
    os.fork() and os._exit(0)
print("never caught")
"""
BURROWER = """
import os
os.chdir(os.environ["TMPDIR"])
print(os.getcwd())
for _ in range(2500):
    os.mkdir("d"), os.chdir("d")
raise SystemExit(3)
"""


def test_a_process_that_keeps_changing_its_pid_is_killed(shared_broker):
    key = shared_broker.assign(sys.executable, "-Sc", HOPPER, grace_s=0.1)
    assert (shared_broker.output(key), shared_broker.end(key).exit_code) == ("", 0)


def test_a_very_deep_tmpdir_is_removed_and_costs_no_exit_code(shared_broker):
    key = shared_broker.assign(sys.executable, "-Sc", BURROWER)
    assert (shared_broker.end(key).exit_code, shared_broker.end(key).reason) == (3, None)
    until(lambda: not os.path.exists(shared_broker.line(key)))


@pytest.mark.parametrize(
    "files",
    [{"stderr": "/dev/stdout"}, {"stdout": "/dev/stderr"}, {"stdout": "/dev/fd/1"}],
    ids=str,
)
def test_an_output_sent_to_a_standard_stream_stays_in_the_log(shared_broker, files):
    assert shared_broker.output(shared_broker.sh("echo out; echo err >&2", **files)) == "out\nerr\n"


def test_errors_can_follow_the_output_into_its_file(shared_broker, tmp_path):
    files = {"stdout": f"{tmp_path}/both", "stderr": "/dev/stdout"}
    assert shared_broker.output(shared_broker.sh("echo out; echo err >&2", **files)) == ""
    assert (tmp_path / "both").read_text() == "out\nerr\n"


def test_a_job_starts_with_nothing_of_its_supervisor(shared_broker):
    script = "ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status"
    for _ in range(2):
        *descriptors, _, blocked, _, ignored = shared_broker.output(
            shared_broker.sh(script)
        ).split()
        assert descriptors == ["0", "1", "2"]
        # The C library keeps the signals from 32 on to itself.
        assert (int(blocked, 16), int(ignored, 16) % 2**31) == (0, 0)


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("echo up; exec >&- 2>&-; sleep 0.1", "up\n"),
        ('rmdir "$PWD" "$TMPDIR" "$GPUDECK_CHECKPOINT_DIR" && echo gone', "gone\n"),
        (r'touch "$TMPDIR/$(printf "\377")" "$(printf "\377")"; chmod 0 "$TMPDIR"', ""),
    ],
)
def test_an_unusual_job_keeps_its_output_and_exit_code(shared_broker, script, output):
    key = shared_broker.sh(f"{script}; exit 5")
    assert (shared_broker.output(key), shared_broker.end(key).exit_code) == (output, 5)


def test_a_job_that_has_suspended_itself_gets_the_stop(shared_broker):
    key = shared_broker.sh("trap 'exit 9' TERM; echo $$; kill -STOP $$; sleep 999", grace_s=999)
    pid = shared_broker.line(key)
    shared_broker.stop(key)
    assert shared_broker.end(key).exit_code == 9
    assert not is_alive(pid)


def test_a_large_environment_arrives_and_one_beyond_the_kernel_is_named(shared_broker):
    env = {f"V{number}": "x" * 100_000 for number in range(8)}
    assert shared_broker.output(shared_broker.sh("echo ${#V7}", env=env)) == "100000\n"
    end = shared_broker.end(shared_broker.assign("true", env={"V": "x" * 3_000_000}))
    assert (end.reason, "too long" in end.detail) == ("start_failed", True)


def test_a_script_with_windows_line_ends_is_told_so(shared_broker, tmp_path):
    (script := tmp_path / "run.sh").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    script.chmod(0o755)
    end = shared_broker.end(shared_broker.assign(str(script)))
    assert (end.reason, "dos2unix" in end.detail) == ("program_missing", True)
