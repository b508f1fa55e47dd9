"""Stores each job's environment as changes to a base, and erases the bases' values on time.

A new spec uses the closest of its owner's recent bases. Its environment becomes a base itself if
none is close, or if the changes stored against the closest have added up to the size of a new one.
Owners never share a base.

A value of a base is erased as soon as every spec that is not erased has changed or removed it.
So a job's secret goes with that job, even if its environment is the base of later ones.

The invariant: memory has one object for each base, which holds no value that the database lacks.
A spec's changes, computed against that object, are therefore complete in the database too.
"""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from sqlalchemy import Connection, delete, exists, select, update

from gpudeck_broker.core.environments import BaseEnvironment, SharedEnvironment, Variables
from gpudeck_broker.core.model import Spec
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.mapping import ColumnValues, from_json, sanitize, to_json
from gpudeck_broker.store.queries import fetch_by_keys, in_keys
from gpudeck_broker.store.tables import base_environments, specs

# A smaller environment is stored whole, and changes this small end the search for a closer base.
_SMALL_CHARS = 400
_BASES_PER_OWNER = 16

_BASES_BY_ID = select(base_environments).where(in_keys(base_environments.c.id))


class _Match(NamedTuple):
    """A base, with the changes that turn it into a new spec's environment."""

    base: BaseEnvironment
    changes: str


class EnvironmentStore:
    """The bases of environments, in the database and in memory. Only `bases` is for any thread."""

    def __init__(self, backend: Backend) -> None:
        self._connect = backend.read_connection
        self._in_memory: WeakValueDictionary[int, BaseEnvironment] = WeakValueDictionary()
        # Keeps a reader from adding a base that it read before an erasure was committed.
        self._lock = threading.RLock()
        self._recent_bases: dict[str, dict[int, int]] = {}
        """By owner and base id, the length of the changes stored so far. The last used is last."""

    def reset(self) -> None:
        """Forget every base, since the database may differ from memory."""
        with self._lock:
            self._in_memory.clear()
        self._recent_bases.clear()

    def bases(
        self, connection: Connection, ids: Iterable[int | None]
    ) -> dict[int, BaseEnvironment]:
        """Return the bases with these ids, less any that have been deleted."""
        wanted = set(filter(None, ids))
        if not wanted:
            return {}
        with self._lock:
            found = {base.id: base for base in map(self._in_memory.get, wanted) if base}
            # Successive bases have most of their texts in common.
            texts: dict[str | None, str | None] = {}
            for row in fetch_by_keys(connection, _BASES_BY_ID, wanted - found.keys()):
                stored: Variables = from_json(row.variables, secret=True)
                values = map(texts.setdefault, stored.values(), stored.values())
                base = BaseEnvironment(row.id, dict(zip(stored, values, strict=True)))
                found[row.id] = self._in_memory[row.id] = base
        return found

    def share(self, new_specs: Iterable[Spec]) -> list[ColumnValues]:
        """Replace the specs' environments with equal shared ones, and return the new bases' rows.

        Call `reset` if the rows are then not committed.
        """
        rows = []
        for spec in new_specs:
            env = spec.request.env.copy()
            size = sum(map(len, env)) + sum(map(len, env.values()))
            if size < _SMALL_CHARS or spec.env_erased:
                continue
            recent = self._recent_bases_of(spec.owner)
            match = self._closest(env, list(reversed(recent)))
            if match and len(match.changes) < size / 2:
                stored_chars = recent.pop(match.base.id) + len(match.changes)
                recent[match.base.id] = stored_chars if stored_chars < size else 0
                if stored_chars < size:
                    _set_environment(spec, SharedEnvironment(*match))
                    continue
            rows.append(self._add_base(spec, env, match.base if match else None))
        return rows

    @contextmanager
    def erasing(self) -> Iterator[None]:
        """Surround a transaction that calls `erase_unused`, so that no base is read meanwhile."""
        with self._lock:
            yield

    def erase_unused(self, connection: Connection, ids: Collection[int | None]) -> None:
        """Erase the values of these bases that no spec needs, and delete those without a spec."""
        for row in fetch_by_keys(connection, _BASES_BY_ID, filter(None, ids)):
            variables: Variables = from_json(row.variables, secret=True)
            erased = dict.fromkeys(_unused_names(connection, row.id, variables))
            variables |= erased
            base = self._in_memory.get(row.id)
            if base:
                base.variables = base.variables | erased
            is_this_base = base_environments.c.id == row.id
            if erased:
                erase = update(base_environments).values(variables=to_json(variables))
                connection.execute(erase.where(is_this_base))
            if not any(variables.values()):
                has_specs = exists().where(specs.c.base_environment == row.id)
                connection.execute(delete(base_environments).where(is_this_base, ~has_specs))

    def _recent_bases_of(self, owner: str) -> dict[int, int]:
        if owner not in self._recent_bases:
            table = base_environments
            owned = select(table.c.id).where(table.c.owner == sanitize(owner))
            with self._connect() as connection:
                ids = connection.scalars(owned.order_by(table.c.id.desc()).limit(_BASES_PER_OWNER))
                self._recent_bases[owner] = dict.fromkeys(sorted(ids), 0)
        return self._recent_bases[owner]

    def _closest(self, env: dict[str, str], base_ids: list[int]) -> _Match | None:
        """Return the base from which `env` differs least, or the first that is close enough."""
        best = None
        for base_id in base_ids:
            base = self._in_memory.get(base_id)
            if base is None:
                with self._connect() as connection:
                    base = self.bases(connection, [base_id]).get(base_id)
            if base is None:  # it has been deleted
                continue
            changes = base.changes_to(env)
            if best is None or len(changes) < len(best.changes):
                best = _Match(base, changes)
                if len(changes) < _SMALL_CHARS:
                    break
        return best

    def _add_base(
        self, spec: Spec, env: dict[str, str], similar: BaseEnvironment | None
    ) -> ColumnValues:
        """Make a spec's environment a base, which reuses the equal texts of a `similar` one."""
        old = similar.variables if similar else {}
        texts = {text: text for text in (*old, *old.values()) if text}
        variables: Variables = {
            texts.get(name, name): texts.get(value, value) for name, value in env.items()
        }
        base = BaseEnvironment(spec.id, variables)
        with self._lock:
            self._in_memory[base.id] = base
        recent = self._recent_bases[spec.owner]
        recent[base.id] = 0
        if len(recent) > _BASES_PER_OWNER:
            del recent[next(iter(recent))]
        _set_environment(spec, SharedEnvironment(base, "{}"))
        return {"id": base.id, "owner": sanitize(spec.owner), "variables": to_json(variables)}


def _set_environment(spec: Spec, env: SharedEnvironment) -> None:
    spec.request = spec.request.model_copy(update={"env": env})


def _unused_names(connection: Connection, base_id: int, variables: Variables) -> set[str]:
    """Return the names of a base's values that every spec that is not erased has overridden."""
    names = {name for name, value in variables.items() if value is not None}
    users = select(specs.c.env).where(specs.c.base_environment == base_id, ~specs.c.env_erased)
    # The first few specs usually show that every value is still needed.
    with connection.execute(users.execution_options(yield_per=100)) as rows:
        for row in rows:
            names.intersection_update(from_json(row.env, secret=True))
            if not names:
                break
    return names
