"""The options: the common ones, then all others behind "more"."""

from collections.abc import Iterable, Mapping, Sequence

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from gpudeck.submitting.options import Option
from gpudeck.wire.preflight import Problem
from gpudeck_tui.submit.fields import BY_FIELD, COMMON, Texts, default_text
from gpudeck_tui.submit.inputs import Completer, SwitchField, TextField
from gpudeck_tui.text import plain


class Entry(Widget):
    """A field with its label, its help where there is room, and under it any problem."""

    def __init__(self, option: Option, text: str) -> None:
        super().__init__()
        self.option = option
        self.field = SwitchField(text) if option.is_switch else TextField(text)
        self.field.placeholder = default_text(option)
        self._note = Static(classes="note")
        self._noted: Sequence[Problem] = ()

    def compose(self) -> ComposeResult:
        yield Static(self.option.label, classes="label")
        yield self.field
        yield Static(plain(self.option.help), classes="help")
        yield self._note

    def note(self, problems: Sequence[Problem]) -> None:
        if problems == self._noted:
            return
        self._noted = problems
        is_error = any(problem.severity == "error" for problem in problems)
        self.set_class(is_error, "-error").set_class(bool(problems), "-noted")
        said = " ".join(p.message.removeprefix(f"{self.option.label}: ") for p in problems)
        self._note.update(plain(f"{'✗' if is_error else '!'} {said}"))


class More(Static, can_focus=True):
    BINDINGS = [Binding("enter,space", "screen.more", "open or close", show=False)]

    async def on_click(self) -> None:
        await self.run_action("screen.more")


class Sheet(VerticalScroll, can_focus=False):
    BINDINGS = [
        Binding("down", "app.focus_next", "next field", show=False),
        Binding("up", "app.focus_previous", "previous field", show=False),
    ]

    def __init__(self, texts: Texts, left_out: Iterable[str]) -> None:
        super().__init__()
        self.border_title = "Options"
        self.is_open = False
        fields = dict.fromkeys((*COMMON, *BY_FIELD)).keys() - {"cmd", *left_out}
        self.entries = {f: Entry(BY_FIELD[f], texts.get(f, "")) for f in BY_FIELD if f in fields}
        self._rest = [entry for field, entry in self.entries.items() if field not in COMMON]
        self._more = More()
        self._rest_box: Widget | None = None

    def compose(self) -> ComposeResult:
        yield from (self.entries[field] for field in COMMON)
        self.count_hidden()
        yield self._more

    def texts(self) -> dict[str, str]:
        return {field: entry.field.value for field, entry in self.entries.items()}

    async def open(self, is_open: bool) -> None:
        """The others are mounted only now, so that the form itself shows at once."""
        self.is_open = is_open
        self.count_hidden()
        if self._rest_box:
            self._rest_box.display = is_open
        elif is_open:
            self._rest_box = Widget(*self._grouped(), classes="rest")
            await self.mount(self._rest_box)

    async def toggle(self) -> None:
        await self.open(not self.is_open)
        self.screen.set_focus(self._more, scroll_visible=False)
        self.call_after_refresh(self._more.scroll_visible, animate=False, top=self.is_open)

    async def go_to(self, field: str) -> None:
        if field not in COMMON:
            await self.open(True)
        self.entries[field].field.focus()
        self.call_after_refresh(self.entries[field].scroll_visible, animate=False)

    def count_hidden(self) -> None:
        """What is set stays in sight, even while its field is not."""
        used = [entry.option.label for entry in self._rest if entry.field.value.strip()]
        closed = f"▸ More options: {', '.join(used)} set" if used else "▸ More options"
        self._more.update("▾ More options" if self.is_open else closed)

    def note(self, problems: Mapping[str | None, list[Problem]]) -> None:
        for field, entry in self.entries.items():
            entry.note(problems.get(field, ()))

    def suggest(self, field: str, names: Sequence[str]) -> None:
        widget = self.entries[field].field
        if isinstance(widget, TextField):
            widget.suggester = Completer(names, listed=BY_FIELD[field].kind.repeats)

    def _grouped(self) -> list[Widget]:
        widgets: list[Widget] = []
        for group in dict.fromkeys(entry.option.group for entry in self._rest):
            widgets.append(Static(group, classes="group"))
            widgets += [entry for entry in self._rest if entry.option.group == group]
        return widgets
