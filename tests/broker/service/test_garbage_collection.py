import subprocess
import sys

# This runs in a subprocess, as `GarbageCollector` takes over the whole process.
CYCLES = """
import asyncio, weakref
from gpudeck_broker.service.garbage_collection import GarbageCollector

class Cycle:
    def __init__(self):
        self.itself = self

async def main():
    GarbageCollector().collect_periodically()
    freed = []
    while len(freed) < 5000:
        for _ in range(500):
            weakref.finalize(Cycle(), freed.append, 1)
        await asyncio.sleep(0.02)

asyncio.run(main())
"""


def test_a_steady_flow_of_cycles_is_freed_without_a_full_collection():
    assert subprocess.run([sys.executable, "-c", CYCLES], timeout=60, check=False).returncode == 0


HOURS = """
import asyncio, gc, sys
from gpudeck_broker.service.garbage_collection import GarbageCollector

async def main():
    now = 0
    collector = GarbageCollector(lambda: now)

    def full_collections_in(hours):
        nonlocal now
        before = gc.get_stats()[2]["collections"]
        for _ in range(hours):
            now += 3600
            collector.collect_periodically()
        return gc.get_stats()[2]["collections"] - before

    assert full_collections_in(24) == 0
    kept = [[] for _ in range(sys.getallocatedblocks())]
    assert full_collections_in(24) == 1
    collector.reset()
    assert full_collections_in(24) == 1

asyncio.run(main())
"""


def test_a_full_collection_runs_only_after_growth_or_a_reload():
    assert subprocess.run([sys.executable, "-c", HOURS], timeout=60, check=False).returncode == 0
