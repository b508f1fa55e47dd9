"""What the stage timers cost, as a part of a submit to a real broker that has nothing to probe."""

import json
import tempfile
import timeit
from pathlib import Path

from harness.api import Api
from harness.fleet import Fleet
from peer_benchmarks.measurements import median_ms

from gpudeck_broker.core.submit_timings import SUBMIT_STAGES
from gpudeck_broker.service.metrics import Stopwatch

_ROUNDS = 20_000


def time_one_submit() -> None:
    """Each lap, and the laps as the database stores them."""
    watch = Stopwatch()
    for stage in SUBMIT_STAGES:
        watch.lap(stage)
    json.dumps(watch.timings.by_stage())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        api = Api(fleet.url, fleet.token)
        submit_ms = median_ms(lambda: api.post("/submit", {"cmd": ["true"]}), 500)
    timers_ms = min(timeit.repeat(time_one_submit, number=_ROUNDS, repeat=3)) / _ROUNDS * 1000
    print(f"timers {timers_ms:.4f} ms, submit {submit_ms:.2f} ms: {timers_ms / submit_ms:.1%}")


if __name__ == "__main__":
    main()
