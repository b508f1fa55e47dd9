"""The filter language: `state:failed owner:ana lr=`. Every term must match."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from gpudeck.errors import BadValue, did_you_mean
from gpudeck.models.state import LIVE_STATES, State
from gpudeck.refs import parse_ref
from gpudeck_tui.feed import Feed, Row
from gpudeck_tui.feed.history import ENDED, Scope
from gpudeck_tui.states import LOOKS

Test = Callable[[Row], bool]

_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_STATES: dict[str, set[str]] = {
    **{state.value: {state} for state in State},
    **{look.word: {state} for state, look in LOOKS.items()},
    "held": {"held"},
    "done": {State.COMPLETED},
    "live": {*LIVE_STATES, "held"},
    "ended": set(ENDED),
}


class Query:
    """A half-typed name matches each name that it begins; a whole one matches only itself."""

    def __init__(self, text: str, feed: Feed) -> None:
        self.text = text.strip()
        self.problem: str | None = None
        self.scope = Scope()
        self._feed = feed
        self._tests = [test for term in _TERM.findall(text) if (test := self._term(term))]

    def __bool__(self) -> bool:
        return bool(self._tests)

    def matches(self, row: Row) -> bool:
        return not self._tests or all(test(row) for test in self._tests)

    def _term(self, term: str) -> Test | None:
        if not term.startswith("!"):
            return self._test(term.replace('"', ""))
        scope, test = self.scope, self._test(term[1:].replace('"', ""))
        self.scope = scope
        return (lambda row: not test(row)) if test else None

    def _test(self, term: str) -> Test | None:
        key, colon, value = term.partition(":")
        readers = {"state": self._state, "owner": self._owner, "project": self._project}
        readers |= {"on": self._place, "host": self._place, "id": self._ids}
        if not (colon and key.lower() in readers):
            if colon and (guess := did_you_mean(key, readers)):
                self.problem = f"There is no filter {key!r}{guess}."
            return _words(term.casefold()) if term else None
        return readers[key.lower()](value) if value.strip(",") else None

    def _state(self, typed: str) -> Test:
        words = _named(typed, _STATES) & _STATES.keys()
        if not words:
            self.problem = f"There is no state {typed!r}{did_you_mean(typed, _STATES)}."
        states = {state for word in words for state in _STATES[word]}
        self._narrow(states=tuple(state for state in self.scope.states if state in states))
        return lambda row: row.standing in states

    def _owner(self, typed: str) -> Test:
        known = self._feed.owners
        is_me = typed == "me" and "me" not in known
        names = {self._feed.caller.name} if is_me else _named(typed, known)
        self._narrow(owner=_only(names))
        return lambda row: row.owner in names

    def _project(self, typed: str) -> Test:
        names = _named(typed, self._feed.projects)
        self._narrow(project=_only(names))
        folded = {name.casefold() for name in names}
        return lambda row: (row.project or "").casefold() in folded

    def _place(self, typed: str) -> Test:
        host, _, cards = typed.partition(":")
        names = _named(host, self._feed.workers) or set(self._feed.workers)
        indices = {int(index) for index in re.findall(r"[0-9]{1,6}", cards)}
        self._narrow(worker=_only(names))
        return lambda row: (
            row.worker in names and not (indices and indices.isdisjoint(row.gpu_indices))
        )

    def _ids(self, typed: str) -> Test:
        try:
            refs = [parse_ref(part.rstrip("-")) for part in typed.split(",") if part]
        except BadValue as error:
            self.problem, refs = f"{error}.", []
        if len(refs) == 1 and refs[0].is_array:
            self._narrow(array_id=refs[0].first)
        elif not any(ref.is_array for ref in refs):
            self._narrow(before_id=1 + max((ref.last for ref in refs), default=0))
        return lambda row: any(
            row.array_id == ref.first if ref.is_array else ref.first <= row.id <= ref.last
            for ref in refs
        )

    def _narrow(self, **fields: Any) -> None:
        self.scope = replace(self.scope, **fields)


def _words(typed: str) -> Test:
    def test(row: Row) -> bool:
        words = f"{row.name or ''}\n{row.command}\n{row.owner}\n{row.project or ''}"
        is_id = typed == str(row.id) or (row.array_id is not None and typed == f"a{row.array_id}")
        return is_id or typed in f"{words}\n{row.worker or ''}".casefold()

    return test


def _named(typed: str, known: Iterable[str]) -> set[str]:
    """A name that is not known may still be in the history."""
    found: set[str] = set()
    for part in filter(None, typed.split(",")):
        begun = {name for name in known if name.casefold().startswith(part.casefold())}
        found |= {name for name in begun if len(name) == len(part)} or begun or {part}
    return found


def _only(names: set[str]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None
