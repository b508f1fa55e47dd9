"""Compares the readings with nvidia-smi and with CUDA itself, on a host that has a card."""

import os
import shutil
import subprocess
import sys

import pytest

from gpudeck.models.agent import Claim
from gpudeck_agent.gpus import open_cards, visible_devices
from gpudeck_agent.gpus.source import is_slice
from tests.support.waiting import until

pytestmark = pytest.mark.gpu

HOLD_ONE_GIB = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
uuid = ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuDeviceGetUuid_v2(uuid, device) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(2**30)) == 0
print(uuid.raw.hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def source():
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"]).returncode:
        pytest.skip("this host has no NVIDIA card")
    source = open_cards(None, os.environ)
    until(lambda: source.read().cards)
    yield source
    source.close()


def test_numbers_names_and_sizes_are_those_of_nvidia_smi(source):
    query = ["--query-gpu=uuid,index,name,memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    listed = {line.split(", ")[0]: line.split(", ")[1:] for line in lines}
    cards, fault = source.read()
    assert fault is None
    for card in (card for card in cards if not is_slice(card.uuid)):
        index, name, total_mib = listed[card.uuid]
        assert (card.index, card.model) == (int(index), name)
        assert card.unified or card.total_gb * 1024 == pytest.approx(int(total_mib), abs=2)


def test_a_cuda_process_lands_on_the_card_shown_and_its_memory_is_seen(source):
    cards = source.read().cards
    card = cards[-1]
    devices = visible_devices(Claim(cards=[card.uuid], gpu_indices=[card.index]), cards)
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_ONE_GIB], env=environ, **pipes) as job:
        assert job.stdout.readline().decode().strip() == card.uuid[4:].replace("-", "")
        until(lambda: card.unified or source.read().cards[-1].used_gb >= card.used_gb + 1)
