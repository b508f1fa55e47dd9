import subprocess
import sys

# In a process of its own, as the sweeper takes over the collector.
CYCLES = """
import asyncio, weakref
from gpudeck_broker.service.garbage_collection import Sweeper

class Knot:
    def __init__(self):
        self.itself = self

async def main():
    Sweeper().sweep()
    freed = []
    while len(freed) < 5000:
        for _ in range(500):
            weakref.finalize(Knot(), freed.append, 1)
        await asyncio.sleep(0.02)

asyncio.run(main())
"""


def test_a_steady_flow_of_cycles_is_freed_without_a_full_collection():
    assert subprocess.run([sys.executable, "-c", CYCLES], timeout=60, check=False).returncode == 0
