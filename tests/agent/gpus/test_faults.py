import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from gpudeck_agent.gpus.nvidia import HUNG_AFTER_S, REPLACE_AFTER_S, RETRY_AFTER_S, NvidiaCards
from tests.support.nvml import Card, Code
from tests.support.waiting import until


def put(root, path, text=""):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)


def fault_of(source):
    return source.read().fault


def readers():
    return [child for child in psutil.Process().children() if "nvml.py" in str(child.cmdline())]


def test_a_version_mismatch_is_a_fault_that_ends_when_it_is_mended(driver, open_source, clock):
    source = open_source(Card(), init=Code.VERSION_MISMATCH)
    assert "differ in version" in fault_of(source)
    driver.show(Card())
    clock.now += RETRY_AFTER_S
    until(lambda: not fault_of(source))
    assert source.read().cards[0].total_gb == 24


def test_a_driver_upgrade_under_a_running_agent_is_noticed(driver, open_source):
    stub = Card()
    source = open_source(stub)
    driver.show(stub, init=Code.VERSION_MISMATCH)
    driver.install()
    assert "differ in version" in until(lambda: fault_of(source))
    [card] = source.read().cards
    assert (card.uuid, card.total_gb, card.used_gb, card.lost) == (stub.uuid, 24, None, None)


@pytest.mark.parametrize(
    ("init", "words"), [(0, "finds no GPU"), (Code.DRIVER_NOT_LOADED, "not loaded")]
)
def test_device_files_without_cards_are_a_fault_and_not_a_cpu_host(
    open_source, tmp_path, init, words
):
    assert open_source(init=init).read() == ([], None)
    put(tmp_path, "dev/nvidia0")
    assert words in fault_of(open_source(init=init))


def test_a_card_on_the_bus_whose_driver_is_installed_but_not_loaded_is_a_fault(
    open_source, tmp_path
):
    put(tmp_path, "sys/bus/pci/devices/0000:17:00.0/vendor", "0x10de\n")
    put(tmp_path, "sys/bus/pci/devices/0000:17:00.0/class", "0x030200\n")
    put(tmp_path, "usr/bin/nvidia-smi")
    assert "not loaded" in fault_of(open_source(init=Code.DRIVER_NOT_LOADED))


def test_a_hung_call_becomes_a_fault_without_blocking_and_then_clears(driver, open_source, clock):
    stub = Card()
    source = open_source(stub)
    driver.show(replace(stub, fails={"utilization": Code.HANG}))
    assert source.read().cards[0].utilization == 42
    clock.now += HUNG_AFTER_S
    [card], fault = source.read()
    assert "does not answer" in fault
    assert (card.uuid, card.utilization) == (stub.uuid, None)
    driver.show(stub)
    until(lambda: not fault_of(source))


def test_a_reader_that_stays_hung_is_replaced_and_none_is_left(driver, open_source, clock):
    stub = Card()
    source = open_source(stub)
    [first] = readers()
    driver.show(replace(stub, fails={"memory": Code.HANG}))
    source.read()
    clock.now += REPLACE_AFTER_S
    assert fault_of(source)
    driver.show(stub)
    until(lambda: not fault_of(source))
    [second] = readers()
    assert second != first
    source.close()
    until(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)


def test_a_crash_in_the_library_is_a_fault_and_the_agent_lives(driver, open_source, clock):
    stub = Card()
    source = open_source(stub)
    driver.show(replace(stub, fails={"power": Code.CRASH}))
    assert "crashed" in until(lambda: fault_of(source))
    driver.show(stub)
    clock.now += RETRY_AFTER_S
    until(lambda: not fault_of(source))


def test_a_host_without_a_driver_starts_no_reader(tmp_path):
    assert NvidiaCards({}, tmp_path).read() == ([], None)
    assert readers() == []


def test_the_agent_itself_never_imports_the_binding():
    script = "import sys, gpudeck_agent.gpus; sys.exit('pynvml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
