"""Sets of job ids kept as ranges, so that a range of 10,000 parents costs little more than one.

To index a range, it is cut into aligned blocks: 1, 4, 16... ids that start at a multiple of their
size. A range has a few dozen blocks at most, overlapping ranges share theirs, and an id lies in
just one block of each size. Live jobs are counted by block, so a job's end updates a few counts
however many ranges it lies in.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Set
from itertools import chain

from gpudeck.models.state import State

_BLOCK_SIZES = (4096, 1024, 256, 64, 16, 4, 1)


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Return the same ids as sorted ranges that neither overlap nor touch."""
    merged: list[range] = []
    for ids in sorted(ranges, key=lambda ids: ids.start):
        if merged and ids.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, ids.stop))
        else:
            merged.append(ids)
    return merged


def blocks_containing(job_id: int) -> Iterator[range]:
    """Yield the aligned block of each size that an id lies in."""
    for size in _BLOCK_SIZES:
        start = job_id - job_id % size
        yield range(start, start + size)


def aligned_blocks(ranges: Iterable[range]) -> Iterator[range]:
    """Yield the aligned blocks that make up some ranges."""
    for ids in ranges:
        start = ids.start
        while start < ids.stop:
            for size in _BLOCK_SIZES:
                if start % size == 0 and start + size <= ids.stop:
                    break
            yield range(start, start + size)
            start += size


class BlockStatus:
    """Which jobs of one aligned block are live. Its holder reports each end to `record_end`."""

    __slots__ = ("__weakref__", "_is_live", "first_ends", "ids", "live_count")

    def __init__(self, ids: range, live: Container[int]) -> None:
        self.ids = ids
        self._is_live = bytearray(map(live.__contains__, ids))
        self.live_count = self._is_live.count(1)
        self.first_ends: tuple[tuple[int, State], ...] = ()
        """Of the ends that have been recorded, the job id of the first in each state."""

    def record_end(self, job_id: int, state: State) -> None:
        """Note the end of one of the block's jobs."""
        offset = job_id - self.ids.start
        self.live_count -= self._is_live[offset]
        self._is_live[offset] = False
        if all(state is not seen for _, seen in self.first_ends):
            self.first_ends += ((job_id, state),)


class LiveIds(Set[int]):
    """The ids within some ranges whose jobs are live: a view that lists them in order.

    The count follows later ends only if they are recorded in its `statuses`, which are taken
    from `tracked` where possible.
    """

    __slots__ = ("_live", "_ranges", "_statuses")

    def __init__(
        self,
        ranges: Iterable[range] = (),
        live: Container[int] = (),
        tracked: Mapping[range, BlockStatus] | None = None,
    ) -> None:
        self._ranges = merge_ranges(ranges)
        self._live = live
        statuses = ((tracked or {}).get(ids) or BlockStatus(ids, live) for ids in self.blocks())
        self._statuses = [status for status in statuses if status.live_count]

    def __contains__(self, job_id: object) -> bool:
        is_live = isinstance(job_id, int) and job_id in self._live
        return is_live and any(job_id in ids for ids in self._ranges)

    def __iter__(self) -> Iterator[int]:
        blocks = (status.ids for status in self._statuses if status.live_count)
        return self.within(chain.from_iterable(blocks))

    def __len__(self) -> int:
        return sum(status.live_count for status in self._statuses)

    def __bool__(self) -> bool:
        # This is asked whenever a block empties, so each empty block is passed over only once.
        while self._statuses and not self._statuses[-1].live_count:
            self._statuses.pop()
        return bool(self._statuses)

    def statuses(self) -> dict[range, BlockStatus]:
        """Return the statuses on which the count rests, by block."""
        return {status.ids: status for status in self._statuses}

    def within(self, ids: Iterable[int]) -> Iterator[int]:
        """Yield the live ids of one of this set's blocks."""
        return filter(self._live.__contains__, ids)

    def blocks(self) -> Iterator[range]:
        """Yield the aligned blocks that make up the ranges."""
        return aligned_blocks(self._ranges)


NO_IDS = LiveIds()
