import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.agent import wait_for
from tests.support.services import unavailable
from tests.support.waiting import until

GAP = re.compile(rb"\n\[gpudeck: ([\d,]+) bytes are missing here: ([^\]]*)\]\n")


def numbers(count):
    return "".join(f"{n}\n" for n in range(1, count + 1)).encode()


def test_a_python_line_shows_while_the_job_sleeps(shared_broker):
    key = shared_broker.assign(sys.executable, "-Sc", "import time; print('now'); time.sleep(999)")
    assert shared_broker.line(key) == "now"
    shared_broker.stop(key)
    assert shared_broker.end(key).stopped


def test_a_job_that_prints_is_not_idle(shared_broker, tmp_path):
    script = "for n in $(seq 25); do echo $n; sleep 0.1; done"
    keys = [
        shared_broker.sh(script, idle_timeout_s=2, stdout=out) for out in (None, f"{tmp_path}/out")
    ]
    assert [(shared_broker.end(key).exit_code, shared_broker.end(key).reason) for key in keys] == [
        (0, None)
    ] * 2


def test_every_byte_arrives(shared_broker, tmp_path):
    data = bytes(range(256)) * 40_000
    (tmp_path / "data").write_bytes(data)
    key = shared_broker.assign("cat", str(tmp_path / "data"))
    assert shared_broker.end(key).log_size == len(data)
    assert shared_broker.logs.pop(key) == data


def test_over_the_cap_the_head_and_tail_are_kept_and_the_gap_is_marked(shared_broker):
    key, whole = shared_broker.assign("seq", "200000", log_cap_bytes=40_000), numbers(200000)
    end, log = shared_broker.end(key), bytes(shared_broker.logs[key])
    gap = GAP.search(log)
    assert log[:30_000] == whole[:30_000]
    assert log[gap.end() :] == whole[-10_000:]
    assert (gap[1].decode(), gap[2]) == (f"{len(whole) - 40_000:,}", b"the log went over its cap")
    assert end.exit_code == 0
    assert "missing" in end.note


def test_a_log_just_within_the_cap_is_whole(shared_broker):
    key = shared_broker.assign("seq", "1000", log_cap_bytes=len(numbers(1000)))
    assert shared_broker.output(key).encode() == numbers(1000)


def test_jobs_go_on_through_a_full_disk(broker, start_agent, tmp_path):
    mount = 'mkdir -p "$0" && mount -t tmpfs -o size=8m none "$0" && exec "$@"'
    state = tmp_path / "home" / "agents"
    small_disk = ["unshare", "-Urm", "sh", "-c", mount, str(state)]
    if subprocess.run(["env", *small_disk, "true"], capture_output=True).returncode:
        unavailable("this machine allows no mount namespace")
    agent = start_agent(wrapper=small_disk)
    # More than the supervisor's buffer, the pipe and one read of that pipe can hold together.
    flood = f"{wait_for(tmp_path / 'full')}; seq 1000000; touch {tmp_path}/printed"
    key = broker.sh(f"echo one; {flood}; {wait_for(tmp_path / 'freed')}; echo last; exit 6")
    quiet = broker.sh(f"echo up; {wait_for(tmp_path / 'full')}; exit 7")
    broker.line(key), broker.line(quiet)
    filler = Path(f"/proc/{agent.process.pid}/root{state}/filler")
    with suppress(OSError):
        filler.write_bytes(bytes(9 * 2**20))
    late = broker.assign("echo", "late")
    assert "disk" in broker.usage(late, "wait_reason").wait_reason
    assert "nearly full" in broker.beats[-1].facts.warnings[0]

    (tmp_path / "full").touch()
    until((tmp_path / "printed").exists)
    assert broker.end(quiet).exit_code == 7
    filler.unlink()
    (tmp_path / "freed").touch()
    assert broker.output(late) == "late\n"
    assert broker.end(key).exit_code == 6
    # If the quiet job's folder goes during the flood, a little more fits, and a second gap follows.
    kept, *rest = GAP.split(bytes(broker.logs[key]))
    whole = b"one\n" + numbers(1000000) + b"last\n"
    assert rest and whole.startswith(kept)
    offset = len(kept)
    for lost, cause, kept in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        offset += int(lost.replace(b",", b""))
        assert b"disk" in cause and whole.startswith(kept, offset)
        offset += len(kept)
    assert offset == len(whole)


def test_a_paused_log_is_sent_on_request_and_at_the_end(broker, start_agent, tmp_path):
    broker.log_pause_s = 600
    start_agent()
    steps = [f"echo {n}; until [ -e {tmp_path}/{n} ]; do sleep 0.02; done" for n in (1, 2)]
    key = broker.sh("; ".join([*steps, "echo 3"]))
    assert broker.line(key) == "1"
    (tmp_path / "1").touch()
    until(lambda: broker.usage(key, "log_size").log_size == 4)
    assert broker.text(key) == "1\n"

    broker.resend_log(key, 1)
    until(lambda: broker.text(key) == "1\n2\n")
    (tmp_path / "2").touch()
    assert broker.output(key) == "1\n2\n3\n"
