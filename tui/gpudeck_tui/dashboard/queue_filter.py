"""The queue's filter language, as in `state:failed owner:ana lr=`. Every term must match."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from gpudeck.errors import BadValue, did_you_mean
from gpudeck.models.state import FINAL_STATES, LIVE_STATES, State
from gpudeck.refs import parse_ref
from gpudeck_tui.feed import CachedRow, Feed
from gpudeck_tui.feed.polling import HistoryScope
from gpudeck_tui.theme import STATE_STYLES

Predicate = Callable[[CachedRow], bool]
_TERM = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_STATES: dict[str, set[str]] = {
    **{state.value: {state} for state in State},
    **{state_style.word: {state} for state, state_style in STATE_STYLES.items()},
    "held": {"held"},
    "done": {State.COMPLETED},
    "live": {*LIVE_STATES, "held"},
    "ended": set(FINAL_STATES),
}


class QueueFilter:
    """A parsed filter. `matches` tests a row, and `scope` says which history to load.

    A half-typed name matches each name that it begins; a whole one matches only itself.
    """

    def __init__(self, text: str, feed: Feed) -> None:
        self.text = text.strip()
        self.problem: str | None = None
        self.scope = HistoryScope()
        self._feed = feed
        parsed = [self._parse_term(term) for term in _TERM.findall(text)]
        self._predicates = [predicate for predicate in parsed if predicate]

    def __bool__(self) -> bool:
        return bool(self._predicates)

    def matches(self, row: CachedRow) -> bool:
        return not self._predicates or all(predicate(row) for predicate in self._predicates)

    def _parse_term(self, term: str) -> Predicate | None:
        """Parse a term that may be negated. A negated term does not narrow the scope."""
        if not term.startswith("!"):
            return self._parse_condition(term.replace('"', ""))
        scope = self.scope
        predicate = self._parse_condition(term[1:].replace('"', ""))
        self.scope = scope
        return (lambda row: not predicate(row)) if predicate else None

    def _parse_condition(self, term: str) -> Predicate | None:
        """Parse `key:value` or plain text. Return None for a term that is still empty."""
        key, colon, value = term.partition(":")
        parsers = {"state": self._state, "owner": self._owner, "project": self._project}
        parsers |= {"on": self._place, "host": self._place, "id": self._ids}
        if not (colon and key.lower() in parsers):
            guess = did_you_mean(key, parsers) if colon else ""
            if guess:
                self.problem = f"There is no filter {key!r}{guess}."
            return _text_predicate(term.casefold()) if term else None
        return parsers[key.lower()](value) if value.strip(",") else None

    def _state(self, typed: str) -> Predicate:
        words = _matching_names(typed, _STATES) & _STATES.keys()
        if not words:
            self.problem = f"There is no state {typed!r}{did_you_mean(typed, _STATES)}."
        states = {state for word in words for state in _STATES[word]}
        self._narrow_scope(states=tuple(state for state in self.scope.states if state in states))
        return lambda row: row.status in states

    def _owner(self, typed: str) -> Predicate:
        known = self._feed.owners
        is_me = typed == "me" and "me" not in known
        names = {self._feed.caller.name} if is_me else _matching_names(typed, known)
        self._narrow_scope(owner=_single_name(names))
        return lambda row: row.owner in names

    def _project(self, typed: str) -> Predicate:
        names = _matching_names(typed, self._feed.projects)
        self._narrow_scope(project=_single_name(names))
        folded = {name.casefold() for name in names}
        return lambda row: (row.project or "").casefold() in folded

    def _place(self, typed: str) -> Predicate:
        host, _, cards = typed.partition(":")
        names = _matching_names(host, self._feed.workers) or set(self._feed.workers)
        indices = {int(index) for index in re.findall(r"[0-9]{1,6}", cards)}
        self._narrow_scope(worker=_single_name(names))

        def is_there(host: str | None, cards: tuple[int, ...]) -> bool:
            return host in names and not (indices and indices.isdisjoint(cards))

        return lambda row: (
            is_there(row.worker, row.gpu_indices) or any(is_there(*place) for place in row.places)
        )

    def _ids(self, typed: str) -> Predicate:
        try:
            refs = [parse_ref(part.rstrip("-")) for part in typed.split(",") if part]
        except BadValue as error:
            self.problem = f"{error}."
            refs = []
        if len(refs) == 1 and refs[0].is_array:
            self._narrow_scope(array_id=refs[0].first)
        elif not any(ref.is_array for ref in refs):
            self._narrow_scope(before_id=1 + max((ref.last for ref in refs), default=0))
        return lambda row: any(
            row.array_id == ref.first if ref.is_array else ref.first <= row.id <= ref.last
            for ref in refs
        )

    def _narrow_scope(self, **fields: Any) -> None:
        self.scope = replace(self.scope, **fields)


def _text_predicate(typed: str) -> Predicate:
    """Match text anywhere in a row. A sweep value must match whole: `wd=0` is not `wd=0.1`."""
    typed_key, _, typed_value = typed.partition("=")

    def predicate(row: CachedRow) -> bool:
        words = f"{row.name or ''}\n{row.command}\n{row.owner}\n{row.project or ''}"
        for key, value in (row.sweep_values or {}).items():
            if typed_value and key.casefold() == typed_key:
                return value.casefold() == typed_value
            words += f"\n{key}={value}"
        is_id = typed == str(row.id) or (row.array_id is not None and typed == f"a{row.array_id}")
        return is_id or typed in f"{words}\n{' '.join(row.hosts)}".casefold()

    return predicate


def _matching_names(typed: str, known: Iterable[str]) -> set[str]:
    """Return the known names that `typed` means. An unknown one is kept, for the history."""
    found: set[str] = set()
    for part in filter(None, typed.split(",")):
        begun = {name for name in known if name.casefold().startswith(part.casefold())}
        found |= {name for name in begun if len(name) == len(part)} or begun or {part}
    return found


def _single_name(names: set[str]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None
