"""Times the reads of a user while something else goes on."""

import random
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.api import Api

from load_generator import workload

_PAUSE_S = 0.02


class ReadTimes(list[float]):
    """The seconds that each read took."""

    def percentile_ms(self, percent: int) -> float:
        return statistics.quantiles(self, n=100, method="inclusive")[percent - 1] * 1000


@contextmanager
def timing_reads(api: Api, history: int, queued: int) -> Iterator[ReadTimes]:
    """Time a user's mix of reads, in a thread, for as long as the block runs."""
    reads, over = ReadTimes(), threading.Event()
    own = Api(api.url, api.token)
    thread = threading.Thread(target=_read, args=[own, history, queued, reads, over])
    thread.start()
    try:
        yield reads
    finally:
        assert thread.is_alive(), "a read failed"
        over.set()
        thread.join()


def _read(api: Api, history: int, queued: int, reads: ReadTimes, over: threading.Event) -> None:
    rng = random.Random(0)
    while not over.wait(_PAUSE_S) or len(reads) < 2:
        old, live = rng.randint(1, history), history + rng.randint(1, queued)
        paths = {
            f"/jobs/{live}": 8,
            f"/jobs/{old}": 2,
            "/jobs?limit=50": 4,
            "/jobs?limit=50&state_filter=running": 2,
            f"/jobs?limit=50&state_filter=failed&project={rng.choice(workload.PROJECTS)}": 1,
            f"/events?job_id={old}": 1,
            "/workers": 1,
        }
        began = time.perf_counter()
        api.open("GET", rng.choices(list(paths), list(paths.values()))[0]).read()
        reads.append(time.perf_counter() - began)
