"""Reads that start-up, the history and retention share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    exists,
    func,
    or_,
    select,
    union_all,
)

from gpudeck.models.state import LIVE_STATES, State
from gpudeck_broker.core.model import Array
from gpudeck_broker.store.tables import broker, events, jobs, pruned_jobs, specs

T = TypeVar("T")
Query = Select[*tuple[Any, ...]]

LIVE = sorted(state.value for state in LIVE_STATES)
FAILURES = [State.FAILED.value, State.ORPHANED.value]

# Both databases limit the parameters of a statement.
_MOST_VALUES = 10_000


def among(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """The condition of a query for `fetch_among`."""
    return column.in_(bindparam("values", expanding=True))


def chunks(values: Iterable[T]) -> Iterator[list[T]]:
    items = list(values)
    for start in range(0, len(items), _MOST_VALUES):
        yield items[start : start + _MOST_VALUES]


def fetch_among(
    connection: Connection, query: Query, values: Iterable[Any]
) -> Iterator[Sequence[Any]]:
    for chunk in chunks(sorted(set(values))):
        yield from connection.execute(query, {"values": chunk}).all()


JOBS_BY_ID = select(jobs).where(among(jobs.c.id)).order_by(jobs.c.id)
SPECS_BY_ID = select(specs).where(among(specs.c.id))
_MEMBERS = union_all(
    *(select(t.c.array_id, t.c.state).where(among(t.c.array_id)) for t in (jobs, pruned_jobs))
).subquery()
_ARRAY_COUNTS = select(_MEMBERS, func.count()).group_by(*_MEMBERS.c)


def spec_is_in_use(ended_after: float) -> ColumnElement[bool]:
    recent = or_(jobs.c.finished_at.is_(None), jobs.c.finished_at >= ended_after)
    return exists().where(jobs.c.spec_id == specs.c.id, recent)


def count_arrays(connection: Connection, ids: Iterable[int]) -> list[Array]:
    arrays: dict[int, Array] = {}
    for array_id, state, count in fetch_among(connection, _ARRAY_COUNTS, ids):
        array = arrays.setdefault(array_id, Array(array_id, 0))
        array.size += count
        array.states[State(state)] += count
    return sorted(arrays.values(), key=lambda array: array.id)


def count_states(connection: Connection) -> Counter[State]:
    found = connection.execute(select(jobs.c.state, func.count()).group_by(jobs.c.state))
    return Counter({State(state): count for state, count in found})


def next_ids(connection: Connection) -> dict[str, int]:
    """By the names of the columns of `broker`."""
    counted = {"next_job_id": jobs, "next_spec_id": specs, "next_event_id": events}
    floors = connection.execute(select(broker)).mappings().one()
    return {
        name: max(floors[name], (connection.scalar(select(func.max(table.c.id))) or 0) + 1)
        for name, table in counted.items()
    }
