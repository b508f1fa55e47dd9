import sys

import pytest

from gpudeck.models.agent import Claim
from tests.support.waiting import until


def test_use_is_summed_over_the_tree_and_card_processes_are_attributed(shared_broker):
    claim = Claim(gpus=1, gpu_indices=[1], cards=[shared_broker.beats[-1].reading.cards[1].uuid])
    hog = "import time; held = b'x' * 60_000_000; print(); [time.sleep(.001) for _ in range(10**6)]"
    script = f'(GPUDECK_SIMULATE_VRAM_GB=3 setsid {sys.executable} -Sc "{hog}" &); sleep 999'
    key = shared_broker.sh(script, claim=claim)
    until(lambda: shared_broker.usage(key, "ram_gb").ram_gb > 0.055)
    assert shared_broker.usage(key, "vram_gb").vram_gb == 3
    assert shared_broker.usage(key, "gpu_percent").gpu_percent > 50
    assert shared_broker.usage(key, "cpu_percent").cpu_percent < 150
    assert [p.attempt for p in shared_broker.beats[-1].reading.cards[1].processes] == [key]
    shared_broker.stop(key)
    assert shared_broker.end(key).peak_vram_gb == 3
    assert shared_broker.end(key).peak_ram_gb > 0.055


@pytest.mark.parametrize("stdout", [None, "out.txt"])
def test_progress_is_read_from_the_output_wherever_it_goes(shared_broker, stdout):
    key = shared_broker.sh("echo GPUDECK_PROGRESS 1/4; sleep 999", stdout=stdout)
    assert shared_broker.usage(key, "progress").progress == 0.25
    shared_broker.stop(key)


def test_probes_find_folders_and_programs(shared_broker, tmp_path):
    def probe(program, **fields):
        answer = shared_broker.probe(cmd=[program], **fields)
        return answer.folder_found, answer.program_found, answer.program_path

    (tmp_path / "tool").touch(0o755)
    (tmp_path / "text").touch(0o644)
    assert probe("tool", path=str(tmp_path)) == (None, True, f"{tmp_path}/tool")
    assert probe("./tool", cwd=str(tmp_path))[:2] == (True, True)
    assert probe("./text", cwd=str(tmp_path)) == (True, False, None)
    assert probe("sh", cwd="~")[:2] == (True, True)
    assert probe("no-such-program", cwd="/no/such") == (False, False, None)
    assert probe("a\0b", cwd="/a\0b")[0] is False


def test_a_probe_reads_ctests_costs(shared_broker, tmp_path):
    (tmp_path / "ctest").touch(0o755)
    (tmp_path / "Testing/Temporary").mkdir(parents=True)
    (tmp_path / "Testing/Temporary/CTestCostData.txt").write_text("a 1 12\nb 1 30\n---\n")
    assert (
        shared_broker.probe(cmd=["ctest"], cwd=str(tmp_path), path=str(tmp_path)).expected_run_s
        == 42
    )


def test_with_systemd_run_but_no_user_bus_jobs_run_and_the_worker_says_so(
    broker, start_agent, tmp_path
):
    (tmp_path / "systemd-run").write_text("#!/bin/sh\necho Failed to connect to bus >&2; exit 1")
    (tmp_path / "systemd-run").chmod(0o755)
    start_agent(env={"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_RUNTIME_DIR": str(tmp_path)})
    key = broker.sh("echo ran; grep -c gpudeck- /proc/self/cgroup", claim=Claim(ram_gb=1))
    ran, in_a_cgroup = broker.output(key).split()
    assert ran == "ran"
    is_said = any("not enforced by the kernel" in note for note in broker.beats[-1].facts.notes)
    assert is_said == (in_a_cgroup == "0")


@pytest.mark.slow
def test_heartbeats_go_on_while_the_cards_cannot_be_read(broker, start_agent, tmp_path):
    hang = f"""
import os, time
from gpudeck_agent.gpus.simulated import SimulatedCards as Cards
read = Cards.read
Cards.read = lambda self: time.sleep(999) if os.path.exists("{tmp_path}/hang") else read(self)
"""
    start_agent("--simulate-gpus", "8G", before=hang)
    until(lambda: broker.beats)
    (tmp_path / "hang").touch()
    count = len(broker.beats)
    assert broker.output(broker.assign("echo", "fine")) == "fine\n"
    until(lambda: len(broker.beats) > count + 1)
    assert len(broker.beats[-1].reading.cards) == 1


@pytest.mark.slow
def test_a_fault_in_the_readings_does_not_end_the_agent(broker, start_agent, tmp_path):
    faulty = f"""
import psutil
psutil.cpu_percent = lambda: 100 / int(open("{tmp_path}/divisor").read() or 1)
"""
    (tmp_path / "divisor").write_text("1")
    agent = start_agent(before=faulty)
    until(lambda: broker.beats)
    (tmp_path / "divisor").write_text("0")
    agent.wait_for_log("ZeroDivisionError")
    assert broker.output(broker.assign("echo", "fine")) == "fine\n"
    (tmp_path / "divisor").write_text("50")
    until(lambda: broker.beats[-1].reading.cpu_percent == 2)
    (agent.home / "agent.log").write_text("")
