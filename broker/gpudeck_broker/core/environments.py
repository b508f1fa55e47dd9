"""A job's environment, kept as its differences from one that the same owner sent before.

A submit carries the shell's whole environment, often 50 KB, which hardly changes from one submit
to the next. So an owner's jobs share a base, and each keeps only its own changes to that base.
`store.environments` chooses the bases, stores them and erases their values.
"""

from __future__ import annotations

import json
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import cast

Variables = dict[str, str | None]
"""Values by name. None is an erased value in a base, and a removed variable in a job's changes."""

_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(eq=False, slots=True, weakref_slot=True)
class BaseEnvironment:
    """The variables that several specs of one owner have in common."""

    id: int
    """The id of the spec that first had this environment."""
    variables: Variables
    """Replaced whole when values are erased, because several threads read it."""

    def changes_to(self, env: dict[str, str]) -> str:
        """Return as JSON the changes that turn this base into `env`."""
        base = self.variables
        changes: Variables = {name: value for name, value in env.items() if base.get(name) != value}
        added_count = len(changes.keys() - base)
        if len(base) + added_count > len(env):
            changes |= dict.fromkeys(sorted(base.keys() - env.keys()))
        return _to_json(changes)


class SharedEnvironment(Mapping[str, str]):
    """A base with one spec's changes. It takes the place of the dict in a stored request's `env`.

    Each lookup applies the changes again, so read many variables through `items` or `copy`.
    """

    # Not a dataclass: JSON encoders would write out its fields, with all the base's values.
    __slots__ = ("base", "changes", "mask")

    def __init__(self, base: BaseEnvironment, changes: str, mask: str | None = None) -> None:
        self.base = base
        self.changes = changes
        """As JSON, which takes a fraction of the memory of a dict."""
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
        return self.copy()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def __len__(self) -> int:
        return len(self._merged())

    def __repr__(self) -> str:
        return f"<{len(self)} variables, from base {self.base.id}>"

    def _merged(self) -> Variables:
        changes: Variables = json.loads(self.changes)
        env = self.base.variables | changes
        for name, value in changes.items():
            if value is None:
                del env[name]
        return env


def masked(env: Mapping[str, str], mask: str) -> Mapping[str, str]:
    """Return an environment with the same names, and with `mask` for every value."""
    if isinstance(env, SharedEnvironment):
        return SharedEnvironment(env.base, without_values(env.changes), mask)
    return dict.fromkeys(env, mask)


def without_values(changes: str) -> str:
    """Return the JSON of some variables, or of changes to a base, with every value empty."""
    return _to_json({name: value and "" for name, value in json.loads(changes).items()})


def lacks_values(env: Mapping[str, str]) -> bool:
    """Whether retention has erased values of an environment's base that the environment uses.

    A spec that was read just before its erasure does not say `env_erased`, but this tells.
    """
    return isinstance(env, SharedEnvironment) and None in env.values()
