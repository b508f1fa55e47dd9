"""The parts of queries that start-up, the history and retention share.

These are the job and event filters, lookups by many keys at once, and a few counts.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    bindparam,
    exists,
    func,
    or_,
    select,
    text,
    union_all,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from gpudeck.models.state import LIVE_STATES, State
from gpudeck_broker.core.model import JobArray
from gpudeck_broker.store.mapping import ResultRow, project_key, sanitize
from gpudeck_broker.store.tables import (
    IS_LATER_RANK,
    attempts,
    broker,
    events,
    jobs,
    pruned_jobs,
    specs,
)

T = TypeVar("T")
SelectQuery = Select[*tuple[Any, ...]]
Conditions = list[ColumnElement[bool]]

LIVE_STATE_VALUES = sorted(state.value for state in LIVE_STATES)
FAILURE_STATE_VALUES = [State.FAILED.value, State.ORPHANED.value]

# Both databases limit the number of parameters in a statement.
_MAX_KEYS_PER_STATEMENT = 10_000


# Filters


@dataclass(frozen=True)
class JobFilter:
    """Selects jobs from the history. A field that is left out matches every job."""

    states: Collection[State] = ()
    project: str | None = None
    owner: str | None = None
    worker: str | None = None
    array_id: int | None = None
    warnings_only: bool = False
    before_id: int | None = None
    ended_since: float | None = None
    cause_id: int | None = None
    unstored_warning_ids: Collection[int] = ()
    """For `warnings_only`, the ids of the jobs whose warning is not stored."""

    def conditions(self) -> Conditions:
        """Return the WHERE conditions, written so that the database picks the best index."""
        conditions = equality_conditions(
            jobs,
            cause_id=self.cause_id,
            array_id=self.array_id,
            owner=sanitize(self.owner),
            project_key=project_key(self.project),
        )
        if self.worker is not None:
            conditions.append(_ran_on(self.worker, self.states))
        if self.warnings_only:
            has_warning: ColumnElement[bool] = jobs.c.warning.is_not(None)
            if self.unstored_warning_ids:
                has_warning = or_(has_warning, jobs.c.id.in_(self.unstored_warning_ids))
            conditions.append(has_warning)

        # The indexes of owners and projects give ids in order within each state only, so
        # a query that uses one of them lists the states even if it wants them all.
        has_name = any(name is not None for name in (self.owner, self.project))
        index_has_state = has_name and self.cause_id is None and self.array_id is None
        if self.states or index_has_state:
            other_index_is_better = bool(conditions) and not index_has_state
            state = _Unindexed(jobs.c.state) if other_index_is_better else jobs.c.state
            conditions.append(state.in_(sorted(map(str, self.states or State))))

        if self.before_id is not None:
            conditions.append(jobs.c.id < self.before_id)
        if self.ended_since is not None:
            conditions.append(jobs.c.finished_at >= self.ended_since)
        return conditions


@dataclass(frozen=True)
class EventFilter:
    """Selects events from the history. A field that is left out matches every event."""

    since: float | None = None
    after_id: int | None = None
    job_id: int | None = None
    project: str | None = None
    event: str | None = None
    source: str | None = None

    def conditions(self) -> Conditions:
        """Return the WHERE conditions, written so that the database picks the best index."""
        conditions = equality_conditions(
            events,
            job_id=self.job_id,
            event=sanitize(self.event),
            project_key=project_key(self.project),
            source=sanitize(self.source),
        )
        if self.after_id is not None:
            conditions.append(events.c.id > self.after_id)
        if self.since is not None:
            # A lower bound on the id ends the search early. "+ 0" makes the database find that
            # bound through the index of times, instead of walking the ids from the start.
            recent = events.alias()
            first_id = select(func.min(recent.c.id + 0)).where(recent.c.at >= self.since)
            conditions += [events.c.at >= self.since, events.c.id >= first_id.scalar_subquery()]
        return conditions


def _ran_on(host: str, states: Collection[State]) -> ColumnElement[bool]:
    """Return the condition that a job's last attempt had a task on a host.

    A job's row names the host of rank 0. The other ranks are found among the attempts.
    `states`, which the caller filters by too, only narrow the search.
    """
    other = jobs.alias()
    first_ranks = select(other.c.id).where(other.c.worker == sanitize(host))
    if states:
        first_ranks = first_ranks.where(other.c.state.in_(sorted(map(str, states))))
    later_ranks = select(attempts.c.job_id).where(
        text(IS_LATER_RANK),
        attempts.c.host == sanitize(host),
        exists().where(other.c.id == attempts.c.job_id, other.c.attempt == attempts.c.number),
    )
    return jobs.c.id.in_(union_all(first_ranks, later_ranks))


def equality_conditions(table: Table, **values: Any) -> Conditions:
    """Return `column = value` for each value that is not None.

    Give the most selective column first: only the first condition may use an index.
    """
    conditions: Conditions = []
    for name, value in values.items():
        if value is not None:
            column = _Unindexed(table.c[name]) if conditions else table.c[name]
            conditions.append(column == value)
    return conditions


def spec_is_in_use(ended_after: float) -> ColumnElement[bool]:
    """Return the condition that a spec has a job that is live or ended after the given time."""
    recent = or_(jobs.c.finished_at.is_(None), jobs.c.finished_at >= ended_after)
    return exists().where(jobs.c.spec_id == specs.c.id, recent)


class _Unindexed(FunctionElement[Any]):
    """A column whose index SQLite must not use. Without statistics, SQLite trusts any index."""

    inherit_cache = True


@compiles(_Unindexed)
def _compile_unindexed(element: _Unindexed, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return f"+{column}" if compiler.dialect.name == "sqlite" else column


# Lookups by many keys


def in_keys(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """Return the condition `column IN :keys`, whose keys `fetch_by_keys` supplies."""
    return column.in_(bindparam("keys", expanding=True))


def fetch_by_keys(
    connection: Connection, query: SelectQuery, keys: Iterable[Any]
) -> Iterator[ResultRow]:
    """Run a query that has an `in_keys` condition for any number of keys, lowest keys first."""
    for chunk in chunked(sorted(set(keys))):
        yield from connection.execute(query, {"keys": chunk}).all()


def chunked(keys: Iterable[T]) -> Iterator[list[T]]:
    """Split keys into lists that are short enough for one statement."""
    items = list(keys)
    for start in range(0, len(items), _MAX_KEYS_PER_STATEMENT):
        yield items[start : start + _MAX_KEYS_PER_STATEMENT]


JOBS_BY_ID = select(jobs).where(in_keys(jobs.c.id)).order_by(jobs.c.id)
SPECS_BY_ID = select(specs).where(in_keys(specs.c.id))


# Counts

_ARRAY_MEMBERS = union_all(
    select(jobs.c.array_id, jobs.c.state).where(in_keys(jobs.c.array_id)),
    select(pruned_jobs.c.array_id, pruned_jobs.c.state).where(in_keys(pruned_jobs.c.array_id)),
).subquery()
_ARRAY_STATE_COUNTS = select(_ARRAY_MEMBERS, func.count().label("members")).group_by(
    *_ARRAY_MEMBERS.c
)


def load_arrays(connection: Connection, ids: Iterable[int]) -> list[JobArray]:
    """Return the arrays with these ids, counted from their members, pruned members included."""
    arrays: dict[int, JobArray] = {}
    for row in fetch_by_keys(connection, _ARRAY_STATE_COUNTS, ids):
        array = arrays.setdefault(row.array_id, JobArray(id=row.array_id, size=0))
        array.size += row.members
        array.states[State(row.state)] += row.members
    return sorted(arrays.values(), key=lambda array: array.id)


def _in_range(table: Table) -> ColumnElement[bool]:
    return table.c.id.between(bindparam("first"), bindparam("last"))


_COUNTS_IN_RANGE = union_all(
    *(select(func.count()).where(_in_range(table)) for table in (jobs, pruned_jobs))
)
# Asking for each state by itself takes one step in the index of states, where GROUP BY reads all.
_FIRST_IDS_IN_RANGE = union_all(
    *(
        select(func.min(jobs.c.id)).where(_in_range(jobs), jobs.c.state == state.value)
        for state in State
        if state.is_final
    ),
    select(func.min(pruned_jobs.c.id)).where(_in_range(pruned_jobs)).group_by(pruned_jobs.c.state),
)


def first_in_each_final_state(connection: Connection, ids: range) -> list[int] | None:
    """Return a range's lowest id in each final state, or None if some id never had a job."""
    bounds = {"first": ids[0], "last": ids[-1]}
    if sum(connection.scalars(_COUNTS_IN_RANGE, bounds)) < len(ids):
        return None
    return list(filter(None, connection.scalars(_FIRST_IDS_IN_RANGE, bounds)))


def rerun_array_ids(connection: Connection) -> set[int]:
    """Return the ids of the arrays of which some member has been rerun."""
    query = select(specs.c.rerun_of_array).where(specs.c.rerun_of_array.is_not(None))
    return set(connection.scalars(query))


def count_states(connection: Connection) -> Counter[State]:
    """Count the stored jobs in each state."""
    query = select(jobs.c.state, func.count().label("jobs")).group_by(jobs.c.state)
    return Counter({State(row.state): row.jobs for row in connection.execute(query)})


def next_ids(connection: Connection) -> dict[str, int]:
    """Return the next unused job, spec and event ids, by their column names in `broker`."""
    lower_bounds = connection.execute(select(broker)).mappings().one()
    ids = {}
    for name, table in [("next_job_id", jobs), ("next_spec_id", specs), ("next_event_id", events)]:
        highest = connection.scalar(select(func.max(table.c.id))) or 0
        ids[name] = max(lower_bounds[name], highest + 1)
    return ids
