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
from dataclasses import dataclass
from weakref import WeakValueDictionary, ref

from sqlalchemy import Connection, delete, exists, select, update

from gpudeck_broker.core.environments import (
    BaseEnvironment,
    SharedEnvironment,
    TextPool,
    Variables,
    length_of,
)
from gpudeck_broker.core.model import Spec
from gpudeck_broker.store.backends.base import Backend
from gpudeck_broker.store.mapping import ColumnValues, from_json, sanitize, to_json
from gpudeck_broker.store.queries import fetch_by_keys, in_keys
from gpudeck_broker.store.tables import base_environments, specs

# In characters. A shorter environment is stored whole.
_SMALL_LENGTH = 400
_BASES_PER_OWNER = 16

_BASES_BY_ID = select(base_environments).where(in_keys(base_environments.c.id))


@dataclass(slots=True)
class _Usage:
    """How an owner's specs have used one base since the broker started."""

    total_length: int = 0
    """The length of all their changes."""
    last_length: int = 0
    last_env: ref[SharedEnvironment] | None = None
    """A weak reference, so that no value outlives its job's erasure."""


class EnvironmentStore:
    """The bases of environments, in the database and in memory. Only `bases` is for any thread."""

    def __init__(self, backend: Backend) -> None:
        self._connect = backend.read_connection
        self._in_memory: WeakValueDictionary[int, BaseEnvironment] = WeakValueDictionary()
        # Keeps a reader from adding a base that it read before an erasure was committed.
        self._lock = threading.RLock()
        self._recent_bases: dict[str, dict[int, _Usage]] = {}
        """By owner and base id, in the order in which the bases were last used."""

    def reset(self) -> None:
        """Forget every base, since the database may differ from memory."""
        with self._lock:
            self._in_memory.clear()
        self._recent_bases.clear()

    def bases(
        self, connection: Connection, ids: Iterable[int | None], texts: TextPool | None = None
    ) -> dict[int, BaseEnvironment]:
        """Return the bases with these ids, less any that have been deleted."""
        wanted = set(filter(None, ids))
        if not wanted:
            return {}
        with self._lock:
            found = {base.id: base for base in map(self._in_memory.get, wanted) if base}
            texts = texts or TextPool()
            for row in fetch_by_keys(connection, _BASES_BY_ID, wanted - found.keys()):
                base = BaseEnvironment(row.id, texts.share(from_json(row.variables, secret=True)))
                found[row.id] = self._in_memory[row.id] = base
        return found

    def share(self, new_specs: Iterable[Spec]) -> list[ColumnValues]:
        """Replace the specs' environments with equal shared ones, and return the new bases' rows.

        Call `reset` if the rows are then not committed.
        """
        rows = []
        for spec in new_specs:
            env = spec.request.env.copy()
            length = length_of(env)
            if length < _SMALL_LENGTH or spec.env_erased:
                continue
            recent = self._recent_bases_of(spec.owner)
            shared = self._closest(env, recent)
            if shared is None or not _use_if_worthwhile(shared, length, recent):
                shared = self._add_base(spec.id, env, shared, recent)
                variables = to_json(shared.base.variables)
                rows.append({"id": spec.id, "owner": sanitize(spec.owner), "variables": variables})
            spec.request = spec.request.model_copy(update={"env": shared})
        return rows

    @contextmanager
    def erasing(self) -> Iterator[None]:
        """Surround a transaction that calls `erase_unused`, so that no base is read meanwhile."""
        with self._lock:
            yield

    def erase_unused(self, connection: Connection, ids: Collection[int | None]) -> None:
        """Erase the unneeded values of these bases, and delete any base that has no spec."""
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

    def _recent_bases_of(self, owner: str) -> dict[int, _Usage]:
        if owner not in self._recent_bases:
            table = base_environments
            owned = select(table.c.id).where(table.c.owner == sanitize(owner))
            with self._connect() as connection:
                ids = connection.scalars(owned.order_by(table.c.id.desc()).limit(_BASES_PER_OWNER))
                self._recent_bases[owner] = {base_id: _Usage() for base_id in sorted(ids)}
        return self._recent_bases[owner]

    def _closest(self, env: dict[str, str], recent: dict[int, _Usage]) -> SharedEnvironment | None:
        """Return `env` as changes to the closest of the recent bases.

        The search ends at a base from which `env` differs hardly more than its last user did.
        """
        candidates = []
        for base_id, usage in reversed(recent.items()):
            base = self._in_memory.get(base_id)
            if base is None:
                with self._connect() as connection:
                    base = self.bases(connection, [base_id]).get(base_id)
            if base:
                candidates.append(SharedEnvironment(base, base.changes_to(env)))
                if length_of(candidates[-1].changes) < usage.last_length + _SMALL_LENGTH:
                    break
        return min(candidates, key=lambda each: length_of(each.changes), default=None)

    def _add_base(
        self,
        base_id: int,
        env: dict[str, str],
        closest: SharedEnvironment | None,
        recent: dict[int, _Usage],
    ) -> SharedEnvironment:
        """Make an environment a base, which in memory shares its texts with the `closest`."""
        texts = TextPool(closest.base.variables, closest.changes) if closest else TextPool()
        base = BaseEnvironment(base_id, texts.share(env))
        with self._lock:
            self._in_memory[base_id] = base
        recent[base_id] = _Usage()
        if len(recent) > _BASES_PER_OWNER:
            del recent[next(iter(recent))]
        return SharedEnvironment(base, {})


def _use_if_worthwhile(env: SharedEnvironment, full_length: int, recent: dict[int, _Usage]) -> bool:
    """Record one more use of an environment's base, or return False if a new base is better."""
    length = length_of(env.changes)
    if length > full_length / 2:
        return False
    usage = recent.pop(env.base.id)
    last_env = usage.last_env() if usage.last_env else None
    if last_env is not None:
        env.changes = TextPool(last_env.changes).share(env.changes)
    total_length = usage.total_length + length
    is_worthwhile = total_length < full_length
    recent[env.base.id] = _Usage(total_length, length, ref(env)) if is_worthwhile else _Usage()
    return is_worthwhile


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
