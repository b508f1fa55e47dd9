"""Lets a benchmark time a full collection of cycles in a child process.

Python imports this module at its start when this folder is on PYTHONPATH. SIGUSR2 then runs the
collection, and the process prints what that cost and found.
"""

import gc
import signal
import time


def _collect(*_: object) -> None:
    began = time.perf_counter()
    found = gc.collect()
    print(f"full collection: {time.perf_counter() - began:.3f} s, {found} objects", flush=True)


signal.signal(signal.SIGUSR2, _collect)
