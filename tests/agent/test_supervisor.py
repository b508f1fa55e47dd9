import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck_agent.executors.slurm.executor import write_bundle
from gpudeck_agent.supervisor.journal import Journal, read_status
from gpudeck_agent.supervisor.lifecycle import classify_exit
from gpudeck_agent.supervisor.output import LogWriter
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.ports import ports_outside
from tests.support.agent import is_alive

# What macOS has: `ps` in place of /proc, and no subreaper.
WITHOUT_PROC = (
    "from gpudeck_agent.supervisor import system; system.HAS_PROC = False; "
    "from gpudeck_agent.supervisor.main import main; main()"
)


def write_plan(folder, script):
    plan = Plan(str(folder), ["sh", "-c", script], str(folder), {}, 2**20, grace_s=0.2)
    (folder / "plan.json").write_bytes(plan.encode())


def test_of_racing_supervisors_one_starts_the_job(tmp_path):
    write_bundle(tmp_path / "bundle")
    command = [sys.executable, "-I", "-S", tmp_path / "bundle", tmp_path]
    for _ in range(2):
        write_plan(tmp_path, "echo ran; sleep 0.1")
        for racer in [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(3)]:
            racer.wait()
    assert (tmp_path / "log").read_text() == "ran\n"
    assert read_status(str(tmp_path)).exit_code == 0


@pytest.mark.skipif(not os.path.exists("/bin/ps"), reason="needs ps")
def test_without_proc_a_process_group_is_still_cleared(tmp_path):
    write_plan(tmp_path, "trap '' TERM; sleep 60 & echo $!; exit 3")
    subprocess.run([sys.executable, "-c", WITHOUT_PROC, tmp_path], capture_output=True, check=True)
    status = read_status(str(tmp_path))
    assert status.exit_code == 3
    assert "left behind" in status.note
    assert not is_alive((tmp_path / "log").read_text())


def test_a_torn_line_and_a_later_releases_facts_are_passed_over(tmp_path):
    (tmp_path / "status").write_text(json.dumps({"pid": 5, "new": 1}) + '\n{"exit_co')
    with closing(Journal(str(tmp_path))) as journal:
        journal.add(reason="signal")
    status = read_status(str(tmp_path))
    assert (status.pid, status.exit_code, status.reason) == (5, None, "signal")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=12), st.integers(8, 1000))
def test_a_log_is_whole_or_its_head_and_tail(tmp_path_factory, sizes, cap):
    path = tmp_path_factory.mktemp("log") / "log"
    path.touch()
    chunks = [bytes([128 + number]) * size for number, size in enumerate(sizes)]
    with closing(LogWriter(str(path), cap)) as log:
        for chunk in chunks:
            log.add(chunk)
        assert log.finish()
    whole, kept = b"".join(chunks), bytes(byte for byte in path.read_bytes() if byte >= 128)
    tail = cap // 4
    assert kept == (whole if len(whole) <= cap else whole[: cap - tail] + whole[-tail:])
    assert (b"missing" in path.read_bytes()) == (len(whole) > cap)


@pytest.mark.parametrize("ephemeral", [(32768, 60999), (10000, 60999), (15000, 65535)])
def test_master_ports_lie_outside_the_ephemeral_range(ephemeral):
    ports = ports_outside(*ephemeral)
    assert ports[-1] < ephemeral[0] or ports[0] > ephemeral[1]


@pytest.mark.parametrize(
    ("wait_status", "kernel_killed", "reason"),
    [
        (signal.SIGKILL, True, "out_of_memory"),
        (137 << 8, True, "out_of_memory"),
        (signal.SIGKILL, False, "signal"),
        (1 << 8, True, None),
    ],
)
def test_a_kill_counts_as_lack_of_ram_only_if_the_kernel_just_made_one(
    wait_status, kernel_killed, reason
):
    assert classify_exit(wait_status, [], kernel_killed=kernel_killed)[0] == reason
