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
