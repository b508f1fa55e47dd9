"""Times the reads of a user while something else goes on."""

import random
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rig.api import Api

from crowd import mix

_PAUSE_S = 0.02


class Reads(list[float]):
    def percentile_ms(self, percent: int) -> float:
        return statistics.quantiles(self, n=100, method="inclusive")[percent - 1] * 1000


@contextmanager
def reading(api: Api, history: int, queued: int) -> Iterator[Reads]:
    reads, over = Reads(), threading.Event()
    own = Api(api.url, api.token)
    thread = threading.Thread(target=_read, args=[own, history, queued, reads, over])
    thread.start()
    try:
        yield reads
    finally:
        assert thread.is_alive(), "a read failed"
        over.set()
        thread.join()


def _read(api: Api, history: int, queued: int, reads: Reads, over: threading.Event) -> None:
    dice = random.Random(0)
    while not over.wait(_PAUSE_S) or len(reads) < 2:
        old, live = dice.randint(1, history), history + dice.randint(1, queued)
        paths = {
            f"/jobs/{live}": 8,
            f"/jobs/{old}": 2,
            "/jobs?limit=50": 4,
            "/jobs?limit=50&state_filter=running": 2,
            f"/jobs?limit=50&state_filter=failed&project={dice.choice(mix.PROJECTS)}": 1,
            f"/events?job_id={old}": 1,
            "/workers": 1,
        }
        began = time.perf_counter()
        api.open("GET", dice.choices(list(paths), list(paths.values()))[0]).read()
        reads.append(time.perf_counter() - began)
