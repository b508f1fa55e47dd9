"""The options: the common ones, then all others behind "more"."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from gpudeck.models.base import Problem
from gpudeck_tui.submit.entry import Entry
from gpudeck_tui.submit.fields import BY_FIELD, COMMON, Texts
from gpudeck_tui.submit.inputs import FIELD_KEYS, Completer, TextField


class More(Static, can_focus=True):
    BINDINGS = [Binding("enter,space", "screen.more", "open or close", show=False)]

    async def on_click(self) -> None:
        await self.run_action("screen.more")


class Sheet(VerticalScroll, can_focus=False):
    BINDINGS = FIELD_KEYS

    def __init__(self, texts: Texts, left_out: Iterable[str]) -> None:
        super().__init__()
        self.border_title = "Options"
        self.is_open = False
        self.fields = [field for field in BY_FIELD if field not in ("cmd", *left_out)]
        self._common = [field for field in COMMON if field in self.fields]
        self.entries = {f: Entry(BY_FIELD[f], texts.get(f, "")) for f in self._common}
        """The others are made only when they are first shown, so that the form opens at once."""
        self._unmade = {f: texts.get(f, "") for f in self.fields if f not in COMMON}
        self._problems: Mapping[str | None, list[Problem]] = {}
        self._placeholders: Texts = {}
        self._names: Mapping[str, Sequence[str]] = {}
        self._more = More()
        self._rest: Widget | None = None

    def compose(self) -> ComposeResult:
        yield from (self.entries[field] for field in self._common)
        self.count_hidden()
        yield self._more

    def texts(self) -> dict[str, str]:
        return self._unmade | {field: entry.field.value for field, entry in self.entries.items()}

    def put(self, texts: Texts) -> None:
        for field, text in texts.items():
            if field in self.entries:
                self.entries[field].field.put(text)
            elif field in self._unmade:
                self._unmade[field] = text

    async def open(self, is_open: bool) -> None:
        self.is_open = is_open
        self.count_hidden()
        if self._rest:
            self._rest.display = is_open
        elif is_open:
            self._rest = Widget(*self._make_the_rest(), classes="rest")
            self.annotate(self._problems, self._placeholders)
            self.suggest(self._names)
            await self.mount(self._rest)

    async def toggle(self) -> None:
        await self.open(not self.is_open)
        first = self.entries[next(f for f in self.fields if f not in COMMON)].field
        self.screen.set_focus(first if self.is_open else self._more, scroll_visible=False)
        self.call_after_refresh(self._more.scroll_visible, animate=False, top=self.is_open)

    async def go_to(self, field: str) -> None:
        if field not in COMMON:
            await self.open(True)
        self.screen.set_focus(self.entries[field].field, scroll_visible=False)
        self.call_after_refresh(self.entries[field].scroll_visible, animate=False)

    def count_hidden(self) -> None:
        """What is set stays in sight, even while its field is not."""
        used = [BY_FIELD[f].label for f, text in self.texts().items() if text and f not in COMMON]
        closed = f"▸ More options: {', '.join(used)} set" if used else "▸ More options"
        self._more.update("▾ More options" if self.is_open else closed, layout=False)

    def annotate(self, problems: Mapping[str | None, list[Problem]], placeholders: Texts) -> None:
        self._problems, self._placeholders = problems, {**self._placeholders, **placeholders}
        for field, entry in self.entries.items():
            entry.note(problems.get(field, ()))
            entry.field.placeholder = self._placeholders.get(field, entry.field.placeholder)

    def suggest(self, names: Mapping[str, Sequence[str]]) -> None:
        self._names = names
        for field in names.keys() & self.entries.keys():
            if isinstance(widget := self.entries[field].field, TextField):
                widget.suggester = Completer(names[field], listed=BY_FIELD[field].kind.repeats)

    def _make_the_rest(self) -> list[Widget]:
        widgets: list[Widget] = []
        for group, fields in groupby(self._unmade, lambda field: BY_FIELD[field].group):
            entries = {field: Entry(BY_FIELD[field], self._unmade[field]) for field in fields}
            widgets += [Static(group, classes="group"), *entries.values()]
            self.entries |= entries
        self._unmade = {}
        return widgets
