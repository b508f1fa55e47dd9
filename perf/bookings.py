"""What bookings cost the scheduler: the same fleet and queue, without them and with them."""

import argparse
import gc
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from statistics import mean
from time import process_time

from scheduling import OWNERS, CoreBenchmark, median_ms

from gpudeck.models.access import Caller
from gpudeck.models.agent import End
from gpudeck.models.booking import BookingRequest
from gpudeck.models.request import JobRequest
from gpudeck_broker.core import bookings, lifecycle
from gpudeck_broker.core.model import Attempt
from gpudeck_broker.core.preflight.bookings import draft_booking
from gpudeck_broker.core.rules import Limits

HOUR = 3600
WARM_UP_PASSES = 30
FORTNIGHT_S = 14 * 24 * HOUR
TIME_LIMITS_S = [None, None, HOUR, 4 * HOUR, 24 * HOUR, 72 * HOUR]


class BookedBenchmark(CoreBenchmark):
    """The scheduling benchmark's mixed requests, with a mix of time limits and some preemptible."""

    starts = 0
    _stopping: Sequence[Attempt] = ()

    def mixed_request(self, size: int | None = None) -> tuple[JobRequest, str]:
        request, owner = super().mixed_request(size)
        request.max_wall_s = self.random.choice(TIME_LIMITS_S)
        request.preemptible = self.random.random() < 0.1
        return request, owner

    def book(self, count: int) -> None:
        """Make bookings all over the fleet and the coming fortnight. One in 20 begins at once."""
        cluster, pick = self.cluster, self.random
        hosts = sorted(cluster.workers)
        while len(cluster.bookings) < count:
            ahead_s = pick.uniform(0, FORTNIGHT_S) if pick.random() > 0.05 else 0
            request = BookingRequest(
                gpus=pick.choice([1, 2, 4, 8]),
                host=pick.choice(hosts),
                start=datetime.fromtimestamp(cluster.now + ahead_s, UTC),
                duration_s=pick.choice([2, 8, 24, 48]) * HOUR,
            )
            caller = Caller(name=f"user{pick.randrange(OWNERS)}", role="user")
            draft = draft_booking(cluster, request, caller, Limits(), self.presets)
            if draft.ok:
                bookings.add(cluster, draft.booking)

    def schedule(self) -> None:
        """Run a pass. Preempted jobs stop before the next, as a fleet's would."""
        for attempt in self._stopping:
            if attempt.is_live:
                lifecycle.end_attempt(self.cluster, attempt, End(exit_code=1, stopped=True))
        lifecycle.schedule(self.cluster)
        changes = self.cluster.take_changes()
        for attempt in changes.new_attempts.values():
            lifecycle.mark_started(self.cluster, attempt, 0, 1)
        self.starts += len(changes.new_attempts)
        attempts = (changes.new_attempts | changes.attempts).values()
        self._stopping = [attempt for attempt in attempts if attempt.stop]

    def submit_and_schedule(self) -> None:
        self.cluster.now += 1
        self.submit(*self.mixed_request())
        self.schedule()

    def steady_pass_ms(self) -> float:
        """Submit one job and end another, as in a steady queue. Return the passes' mean time."""
        self.cluster.now += 1
        self.submit(*self.mixed_request())
        after_submit_ms = median_ms(self.schedule, times=1)
        self.cluster.now += 1
        self.end_oldest()
        return mean((after_submit_ms, median_ms(self.schedule, times=1)))


def _time_pass(bench: BookedBenchmark, work: Callable[[], None]) -> tuple[float, int]:
    """Return the CPU milliseconds of one call, and how many jobs it started."""
    before = bench.starts
    return median_ms(work, times=1), bench.starts - before


def measure(hosts: int, queued: int, booked: int, passes: int) -> dict[str, tuple[float, int]]:
    """Return the mean CPU milliseconds of each kind of pass, and the number of jobs started."""
    bench = BookedBenchmark(hosts, cards=8, cpus=64)
    bench.book(booked)
    bench.random.seed(2)
    bench.fill(queued)
    for _ in range(WARM_UP_PASSES):
        bench.end_and_refill()
    gc.freeze()
    before = bench.starts
    steady_ms = mean(bench.steady_pass_ms() for _ in range(passes))
    figures = {"a pass, steady queue": (steady_ms, bench.starts - before)}
    for name, work in (
        ("an end and a pass", bench.end_and_refill),
        ("a submit and a pass", bench.submit_and_schedule),
        ("a pass with no news", bench.schedule),
    ):
        timed = [_time_pass(bench, work) for _ in range(passes)]
        figures[name] = mean(ms for ms, _ in timed), sum(starts for _, starts in timed)
        if work == bench.submit_and_schedule:
            # Only bookings leave cards free in so full a fleet, so only there do new jobs start.
            figures["  if no job starts"] = mean(ms for ms, starts in timed if not starts), 0
    began = process_time()
    bench.forecast()
    figures["a forecast"] = 1000 * (process_time() - began), 0
    return figures


def main() -> None:
    """Print each cost without and with the bookings, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=500, help="of eight cards each")
    parser.add_argument("--queued", type=int, default=10_000)
    parser.add_argument("--bookings", type=int, default=1000)
    parser.add_argument("--passes", type=int, default=1000)
    arguments = parser.parse_args()
    without, booked = (
        measure(arguments.hosts, arguments.queued, count, arguments.passes)
        for count in (0, arguments.bookings)
    )
    print(f"{'CPU ms':22}{'no bookings':>12}{arguments.bookings:12,}{'ratio':>8}  jobs started")
    for name, (plain_ms, plain_starts) in without.items():
        booked_ms, starts = booked[name]
        figures = f"{plain_ms:12.2f}{booked_ms:12.2f}{booked_ms / plain_ms:8.2f}"
        print(f"{name:22}{figures}  {plain_starts} and {starts}")


if __name__ == "__main__":
    main()
