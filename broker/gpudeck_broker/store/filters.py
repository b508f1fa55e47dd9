"""Which jobs or events a reader wants. A field that is left out matches all."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Table, func, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from gpudeck.models.state import State
from gpudeck_broker.store.tables import events, jobs
from gpudeck_broker.store.text import project_key, storable

Conditions = list[ColumnElement[bool]]


class _Unindexed(FunctionElement[Any]):
    """A column whose index SQLite must not use: with no statistics, it takes any for a good one."""

    inherit_cache = True


@compiles(_Unindexed)
def _render(element: _Unindexed, compiler: SQLCompiler, **options: Any) -> str:
    column = compiler.process(element.clauses, **options)
    return f"+{column}" if compiler.dialect.name == "sqlite" else column


def matching(table: Table, **values: Any) -> Conditions:
    """Give the most selective column first."""
    found: Conditions = []
    for name, value in values.items():
        if value is not None:
            column = _Unindexed(table.c[name]) if found else table.c[name]
            found.append(column == value)
    return found


@dataclass(frozen=True)
class JobFilter:
    states: Collection[State] = ()
    project: str | None = None
    owner: str | None = None
    worker: str | None = None
    array_id: int | None = None
    warnings_only: bool = False
    before_id: int | None = None
    cause_id: int | None = None
    also_warned: Collection[int] = ()
    """For `warnings_only`, the jobs whose warning is not stored."""

    def conditions(self) -> Conditions:
        found = matching(
            jobs,
            cause_id=self.cause_id,
            array_id=self.array_id,
            worker=storable(self.worker),
            owner=storable(self.owner),
            project_key=project_key(self.project),
        )
        if self.warnings_only:
            warned = jobs.c.warning.is_not(None)
            found.append(warned | jobs.c.id.in_(self.also_warned) if self.also_warned else warned)
        # The indexes of workers, owners and projects give ids in order within each state only.
        named = any(name is not None for name in (self.worker, self.owner, self.project))
        by_state = named and self.cause_id is None and self.array_id is None
        if self.states or by_state:
            state = _Unindexed(jobs.c.state) if found and not by_state else jobs.c.state
            found.append(state.in_(sorted(map(str, self.states or State))))
        if self.before_id is not None:
            found.append(jobs.c.id < self.before_id)
        return found


@dataclass(frozen=True)
class EventFilter:
    since: float | None = None
    after_id: int | None = None
    job_id: int | None = None
    project: str | None = None
    event: str | None = None
    source: str | None = None

    def conditions(self) -> Conditions:
        found = matching(
            events,
            job_id=self.job_id,
            event=storable(self.event),
            project_key=project_key(self.project),
            source=storable(self.source),
        )
        if self.after_id is not None:
            found.append(events.c.id > self.after_id)
        if self.since is not None:
            # The first id ends the search early; "+ 0" has it found by the index of times.
            recent = events.alias()
            first = select(func.min(recent.c.id + 0)).where(recent.c.at >= self.since)
            found += [events.c.at >= self.since, events.c.id >= first.scalar_subquery()]
        return found
