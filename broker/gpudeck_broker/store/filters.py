"""Which jobs or events a reader wants. A field that is left out matches all."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Table, func, select

from gpudeck.wire.state import State
from gpudeck_broker.store.tables import events, jobs
from gpudeck_broker.store.text import project_key, storable

Conditions = list[ColumnElement[bool]]


def matching(table: Table, **values: Any) -> Conditions:
    return [table.c[name] == value for name, value in values.items() if value is not None]


@dataclass(frozen=True)
class JobFilter:
    states: Collection[State] = ()
    project: str | None = None
    owner: str | None = None
    worker: str | None = None
    array_id: int | None = None
    warnings_only: bool = False
    before_id: int | None = None

    def conditions(self) -> Conditions:
        found = matching(
            jobs,
            project_key=project_key(self.project),
            owner=storable(self.owner),
            worker=storable(self.worker),
            array_id=self.array_id,
        )
        if self.states:
            found.append(jobs.c.state.in_(sorted(map(str, self.states))))
        if self.warnings_only:
            found.append(jobs.c.warning.is_not(None))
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
            project_key=project_key(self.project),
            event=storable(self.event),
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
