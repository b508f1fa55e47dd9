import sys

import pytest

from gpudeck.models.agent import Claim
from tests.support.waiting import until


def test_use_is_summed_over_the_tree_and_card_processes_are_attributed(shared):
    claim = Claim(gpus=1, gpu_indices=[1], cards=[shared.beats[-1].reading.cards[1].uuid])
    hog = "import time; held = b'x' * 60_000_000; print(); [time.sleep(.001) for _ in range(10**6)]"
    script = f'(GPUDECK_SIMULATE_VRAM_GB=3 setsid {sys.executable} -Sc "{hog}" &); sleep 999'
    key = shared.sh(script, claim=claim)
    until(lambda: shared.usage(key, "ram_gb").ram_gb > 0.055)
    assert shared.usage(key, "vram_gb").vram_gb == 3
    assert shared.usage(key, "gpu_percent").gpu_percent > 50
    assert shared.usage(key, "cpu_percent").cpu_percent < 150
    assert [p.attempt for p in shared.beats[-1].reading.cards[1].processes] == [key]
    shared.stop(key)
    assert shared.end(key).peak_vram_gb == 3
    assert shared.end(key).peak_ram_gb > 0.055


@pytest.mark.parametrize("stdout", [None, "out.txt"])
def test_progress_is_read_from_the_output_wherever_it_goes(shared, stdout):
    key = shared.sh("echo GPUDECK_PROGRESS 1/4; sleep 999", stdout=stdout)
    assert shared.usage(key, "progress").progress == 0.25
    shared.stop(key)


def test_probes_find_folders_and_programs(shared, tmp_path):
    def probe(program, **fields):
        answer = shared.probe(cmd=[program], **fields)
        return answer.folder_found, answer.program_found, answer.program_path

    (tmp_path / "tool").touch(0o755)
    (tmp_path / "text").touch(0o644)
    assert probe("tool", path=str(tmp_path)) == (None, True, f"{tmp_path}/tool")
    assert probe("./tool", cwd=str(tmp_path))[:2] == (True, True)
    assert probe("./text", cwd=str(tmp_path)) == (True, False, None)
    assert probe("sh", cwd="~")[:2] == (True, True)
    assert probe("no-such-program", cwd="/no/such") == (False, False, None)
    assert probe("a\0b", cwd="/a\0b")[0] is False


def test_a_probe_reads_ctests_costs(shared, tmp_path):
    (tmp_path / "ctest").touch(0o755)
    (tmp_path / "Testing/Temporary").mkdir(parents=True)
    (tmp_path / "Testing/Temporary/CTestCostData.txt").write_text("a 1 12\nb 1 30\n---\n")
    assert shared.probe(cmd=["ctest"], cwd=str(tmp_path), path=str(tmp_path)).expected_run_s == 42


def test_with_systemd_run_but_no_user_bus_jobs_run_and_the_worker_says_so(desk, launch, tmp_path):
    (tmp_path / "systemd-run").write_text("#!/bin/sh\necho Failed to connect to bus >&2; exit 1")
    (tmp_path / "systemd-run").chmod(0o755)
    launch(env={"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_RUNTIME_DIR": str(tmp_path)})
    key = desk.sh("echo ran; grep -c gpudeck- /proc/self/cgroup", claim=Claim(ram_gb=1))
    ran, in_a_cgroup = desk.output(key).split()
    assert ran == "ran"
    is_said = any("not enforced by the kernel" in note for note in desk.beats[-1].facts.notes)
    assert is_said == (in_a_cgroup == "0")


@pytest.mark.slow
def test_heartbeats_go_on_while_the_cards_cannot_be_read(desk, launch, tmp_path):
    hang = f"""
import os, time
from gpudeck_agent.readings.simulated import SimulatedCards as Cards
read = Cards.read
Cards.read = lambda self: time.sleep(999) if os.path.exists("{tmp_path}/hang") else read(self)
"""
    launch("--simulate-gpus", "8G", before=hang)
    until(lambda: desk.beats)
    (tmp_path / "hang").touch()
    count = len(desk.beats)
    assert desk.output(desk.assign("echo", "fine")) == "fine\n"
    until(lambda: len(desk.beats) > count + 1)
    assert len(desk.beats[-1].reading.cards) == 1


@pytest.mark.slow
def test_a_fault_in_the_readings_does_not_end_the_agent(desk, launch, tmp_path):
    faulty = f"""
import psutil
psutil.cpu_percent = lambda: 100 / int(open("{tmp_path}/divisor").read() or 1)
"""
    (tmp_path / "divisor").write_text("1")
    agent = launch(before=faulty)
    until(lambda: desk.beats)
    (tmp_path / "divisor").write_text("0")
    agent.says("ZeroDivisionError")
    assert desk.output(desk.assign("echo", "fine")) == "fine\n"
    (tmp_path / "divisor").write_text("50")
    until(lambda: desk.beats[-1].reading.cpu_percent == 2)
    (agent.home / "said").write_text("")
