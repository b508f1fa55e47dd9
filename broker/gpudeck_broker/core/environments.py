"""A job's environment, kept as its differences from one that the same owner sent before.

A submit carries the shell's whole environment, often 50 KB, which hardly changes from one submit
to the next. So an owner's jobs share a base, and each keeps only its own changes to that base.
`store.environments` chooses the bases, stores them and erases their values.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any, cast

Variables = dict[str, str | None]
"""Values by name. None is an erased value in a base, and a removed variable in a job's changes."""

_NO_CHANGES: Variables = {}


@dataclass(eq=False, slots=True, weakref_slot=True)
class BaseEnvironment:
    """The variables that several specs of one owner have in common."""

    id: int
    """The id of the spec that first had this environment."""
    variables: Variables
    """Replaced whole when values are erased, because several threads read it."""

    def changes_to(self, env: dict[str, str]) -> Variables:
        """Return the changes that turn this base into `env`."""
        base = self.variables
        changes: Variables = {name: value for name, value in env.items() if base.get(name) != value}
        added_count = len(changes.keys() - base)
        if len(base) + added_count > len(env):
            changes |= dict.fromkeys(sorted(base.keys() - env.keys()))
        return changes


class SharedEnvironment(Mapping[str, str]):
    """A base with one spec's changes, which takes the place of a stored request's `env` dict."""

    # Not a dataclass: JSON encoders would write out its fields, with all the base's values.
    __slots__ = ("__weakref__", "base", "changes", "mask")

    def __init__(self, base: BaseEnvironment, changes: Variables, mask: str | None = None) -> None:
        self.base = base
        self.changes = changes
        self.mask = mask
        """If set, the text that stands for every value."""

    def copy(self) -> dict[str, str]:
        """Return the variables as a new dict."""
        env = self._merged()
        return cast(dict[str, str], env) if self.mask is None else dict.fromkeys(env, self.mask)

    def items(self) -> ItemsView[str, str]:
        return self.copy().items()

    def values(self) -> ValuesView[str]:
        return self.copy().values()

    def __getitem__(self, name: str) -> str:
        value = self.changes[name] if name in self.changes else self.base.variables[name]
        if value is None and name in self.changes:
            raise KeyError(name)
        return cast(str, value) if self.mask is None else self.mask

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged() if self.changes else self.base.variables)

    def __len__(self) -> int:
        return len(self._merged())

    def __repr__(self) -> str:
        return f"<{len(self)} variables, from base {self.base.id}>"

    def _merged(self) -> Variables:
        env = self.base.variables | self.changes
        for name, value in self.changes.items():
            if value is None:
                del env[name]
        return env


def masked(env: Mapping[str, str], mask: str) -> Mapping[str, str]:
    """Return an environment with the same names, and with `mask` for every value."""
    if isinstance(env, SharedEnvironment):
        base = env.base.variables
        added_or_removed = {
            name: value for name, value in env.changes.items() if value is None or name not in base
        }
        return SharedEnvironment(env.base, without_values(added_or_removed) or _NO_CHANGES, mask)
    return dict.fromkeys(env, mask)


def without_values(variables: Variables) -> Variables:
    """Return variables, or the changes to a base, with every value empty."""
    return {name: None if value is None else "" for name, value in variables.items()}


def length_of(variables: Mapping[str, str | None]) -> int:
    """Return about how many characters some variables take as JSON."""
    values = filter(None, variables.values())
    return len("".join([*variables, *values])) + len('"":"",') * len(variables)


class TextPool:
    """Makes equal names and values of variables one object, for as long as the pool is kept."""

    def __init__(self, *known: Variables) -> None:
        self._texts: dict[Any, Any] = {}
        for variables in known:
            self.share(variables)

    def share(self, variables: Mapping[str, str | None]) -> Variables:
        """Return equal variables, made of the texts that the pool has seen first."""
        first_seen = self._texts.setdefault
        return {
            first_seen(name, name): first_seen(value, value) for name, value in variables.items()
        }


def lacks_values(env: Mapping[str, str]) -> bool:
    """Whether retention has erased values of an environment's base that the environment uses.

    A spec that was read just before its erasure does not say `env_erased`, but this tells.
    """
    return isinstance(env, SharedEnvironment) and None in env.values()
