"""The submit form's widgets: the panel of options, its rows, and the fields in them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise

from rich.segment import Segment
from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Size
from textual.message import Message
from textual.reactive import reactive
from textual.suggester import Suggester
from textual.widget import Widget
from textual.widgets import Input, Static

from gpudeck.ansi import one_line
from gpudeck.models.base import Problem
from gpudeck.submitting.options import Option
from gpudeck_tui.submit.fields import (
    COMMON_FIELDS,
    FORM_OPTIONS,
    FieldTexts,
    default_text,
    printable,
)
from gpudeck_tui.text import Line, clip, fit, wrap_hanging
from gpudeck_tui.theme import current_palette
from gpudeck_tui.widgets.canvas import LineCanvas

# On each field itself: the scrolling keys that an Input inherits would pass them on out of turn.
FIELD_KEYS: list[BindingType] = [
    Binding("down", "app.focus_next", "next field", show=False),
    Binding("up", "app.focus_previous", "previous field", show=False),
]
_LABEL_WIDTH = 14
_MIN_HELP_WIDTH = 30
_WIDE_ROW = 80


class MoreOptions(Static, can_focus=True):
    """The line that opens and closes the less common options."""

    BINDINGS = [Binding("enter,space", "screen.more", "open or close", show=False)]

    async def on_click(self) -> None:
        await self.run_action("screen.more")


class OptionsPanel(VerticalScroll, can_focus=False):
    """The form's options: the common ones, and then all the others behind "More options"."""

    BINDINGS = FIELD_KEYS

    def __init__(self, texts: FieldTexts, omitted_fields: Iterable[str]) -> None:
        super().__init__()
        self.border_title = "Options"
        self.is_open = False
        self.fields = [field for field in FORM_OPTIONS if field not in ("cmd", *omitted_fields)]
        self._common = [field for field in COMMON_FIELDS if field in self.fields]
        self.rows = {
            name: FieldRow(FORM_OPTIONS[name], texts.get(name, "")) for name in self._common
        }
        """The other rows are made only when first shown, so that the form opens at once."""
        self._unbuilt_texts = {
            name: texts.get(name, "") for name in self.fields if name not in COMMON_FIELDS
        }
        self._problems: Mapping[str | None, list[Problem]] = {}
        self._placeholders: FieldTexts = {}
        self._names: Mapping[str, Sequence[str]] = {}
        self._more = MoreOptions()
        self._other_rows: Widget | None = None

    def compose(self) -> ComposeResult:
        yield from (self.rows[field] for field in self._common)
        self.update_more_line()
        yield self._more

    def texts(self) -> dict[str, str]:
        return self._unbuilt_texts | {field: row.field.value for field, row in self.rows.items()}

    def set_texts(self, texts: FieldTexts) -> None:
        for field, text in texts.items():
            if field in self.rows:
                self.rows[field].field.set_text(text)
            elif field in self._unbuilt_texts:
                self._unbuilt_texts[field] = text

    async def open(self, is_open: bool) -> None:
        """Show or hide the less common options."""
        self.is_open = is_open
        self.update_more_line()
        if self._other_rows:
            self._other_rows.display = is_open
        elif is_open:
            self._other_rows = Widget(*self._build_other_rows(), classes="rest")
            self.annotate(self._problems, self._placeholders)
            self.suggest(self._names)
            await self.mount(self._other_rows)

    async def toggle(self) -> None:
        """Open or close "More options", and move the focus accordingly."""
        await self.open(not self.is_open)
        first = self.rows[next(name for name in self.fields if name not in COMMON_FIELDS)].field
        self._focus_and_show(first if self.is_open else self._more, self._more, top=self.is_open)

    async def go_to(self, field: str) -> None:
        """Focus a field, opening "More options" if the field is there."""
        if field not in COMMON_FIELDS:
            await self.open(True)
        self._focus_and_show(self.rows[field].field, self.rows[field])

    def _focus_and_show(self, field: Widget, row: Widget, *, top: bool = False) -> None:
        """Focus a field, and scroll to `row` once it is laid out.

        Esc may have closed the form before either step, and a removed widget has no screen.
        """

        def show() -> None:
            if row.is_attached:
                row.scroll_visible(animate=False, top=top)

        if self.is_attached:
            self.screen.set_focus(field, scroll_visible=False)
            self.call_after_refresh(show)

    def update_more_line(self) -> None:
        """Name the hidden fields that are set in the "More options" line, so none is forgotten."""
        used = [
            FORM_OPTIONS[name].label
            for name, text in self.texts().items()
            if text and name not in COMMON_FIELDS
        ]
        closed = f"▸ More options: {', '.join(used)} set" if used else "▸ More options"
        self._more.update("▾ More options" if self.is_open else closed, layout=False)

    def annotate(
        self, problems: Mapping[str | None, list[Problem]], placeholders: FieldTexts
    ) -> None:
        """Give each field its problems and its placeholder."""
        self._problems = problems
        self._placeholders = {**self._placeholders, **placeholders}
        for field, row in self.rows.items():
            row.set_problems(problems.get(field, ()))
            row.field.placeholder = self._placeholders.get(field, row.field.placeholder)

    def suggest(self, names: Mapping[str, Sequence[str]]) -> None:
        """Give each field its list of completions."""
        self._names = names
        for field in names.keys() & self.rows.keys():
            widget = self.rows[field].field
            if isinstance(widget, TextField):
                widget.suggester = Completer(names[field], is_list=FORM_OPTIONS[field].kind.repeats)

    def _build_other_rows(self) -> list[Widget]:
        widgets: list[Widget] = []
        for group, fields in groupby(self._unbuilt_texts, lambda field: FORM_OPTIONS[field].group):
            rows = {
                field: FieldRow(FORM_OPTIONS[field], self._unbuilt_texts[field]) for field in fields
            }
            widgets += [Static(group, classes="group"), *rows.values()]
            self.rows |= rows
        self._unbuilt_texts = {}
        return widgets


class FieldRow(LineCanvas):
    """One option of the form: a label, a field, its help where there is room, and any problem.

    The row draws everything but the field itself, since each further widget would slow the form's
    opening.
    """

    DEFAULT_CSS = f"FieldRow {{ height: auto; & > * {{ margin-left: {_LABEL_WIDTH}; }} }}"

    def __init__(self, option: Option, text: str) -> None:
        self.option = option
        self.field = SwitchField(text) if option.is_switch else TextField(text)
        self.field.placeholder = default_text(option)
        self._problems: Sequence[Problem] = ()
        super().__init__()
        self.compose_add_child(self.field)

    def set_problems(self, problems: Sequence[Problem]) -> None:
        """Set the problems to show under the field."""
        if list(problems) != list(self._problems):
            self._problems = problems
            self.redraw()
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return 1 + len(self._problem_lines(width))

    def draw(self, width: int, height: int) -> list[Line]:
        palette = self.palette
        style = palette.key if self.field.has_focus else palette.muted
        if self._has_error:
            style = palette.bad
        taken = _LABEL_WIDTH + self.field.outer_size.width + 2
        help_text = (
            clip(self.option.help, width - taken) if width - taken >= _MIN_HELP_WIDTH else ""
        )
        first = [Segment(fit(self.option.label, taken), style), Segment(help_text, palette.muted)]
        return [first, *self._problem_lines(width)]

    def on_click(self) -> None:
        self.field.focus()

    @on(events.DescendantFocus)
    @on(events.DescendantBlur)
    def _focus_moved(self) -> None:
        self.redraw()
        if self._problems:
            self.refresh(layout=True)

    @property
    def _has_error(self) -> bool:
        return any(problem.severity == "error" for problem in self._problems)

    def _problem_lines(self, width: int) -> list[Line]:
        """Lay out the problems: in full only while the field has the focus."""
        if not self._problems:
            return []
        mark, style = ("✗ ", self.palette.bad) if self._has_error else ("! ", self.palette.warn)
        message = " ".join(p.message.removeprefix(f"{self.option.label}: ") for p in self._problems)
        lead = " " * _LABEL_WIDTH + mark if width >= _WIDE_ROW else mark
        if not self.field.has_focus:
            message = clip(one_line(message), width - len(lead))
        return wrap_hanging([Segment(lead, style)], message, style, width)


class Completer(Suggester):
    """Suggests a known name for the whole text or, in a list, for its last item."""

    def __init__(self, names: Sequence[str], *, is_list: bool = False) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._names = [name for name in names if name.isprintable()]
        self._is_list = is_list

    async def get_suggestion(self, value: str) -> str | None:
        start = re.split(r"[, ]", value)[-1] if self._is_list else value
        match = next((name for name in self._names if start and name.startswith(start)), None)
        return value + match[len(start) :] if match else None


class TextField(Input):
    """A one-line field. Enter goes to the next field."""

    BINDINGS = FIELD_KEYS

    def __init__(self, value: str) -> None:
        super().__init__(printable(value), compact=True, select_on_focus=False)
        self.cursor_blink = False

    def set_text(self, text: str) -> None:
        """Replace the text, and put the cursor at its end."""
        self.value = printable(text)
        self.cursor_position = len(self.value)

    async def action_submit(self) -> None:
        self._focus_next_field()

    def _focus_next_field(self) -> None:
        if self.is_attached:  # Esc may have closed the form since the key was pressed.
            self.screen.focus_next()

    def on_paste(self, event: events.Paste) -> None:
        """Paste several lines as one. Textual would silently keep only the first."""
        event.prevent_default()
        event.stop()
        self.replace(printable(_join_script_lines(event.text)), *self.selection)


class CommandField(TextField):
    """The field for the command, which recalls earlier commands as a shell does."""

    BINDINGS = [
        Binding(
            "up,ctrl+r",
            "recall(1)",
            "history",
            tooltip="Recall earlier commands that contain this text",
        ),
        Binding("down", "recall(-1)", "later command", show=False),
    ]

    def __init__(self, value: str, history: Sequence[str]) -> None:
        super().__init__(value)
        self.placeholder = "python train.py --lr 0.1"
        self.suggester = Completer(history)
        self._history = history
        self._lines = [self.value]
        self._history_index = 0

    def action_recall(self, step: int) -> None:
        """Step through the earlier commands that hold the typed text, or all if none does."""
        if self._history_index == 0:
            others = [line for line in self._history if line != self.value]
            self._lines = ["", *([line for line in others if self.value in line] or others)]
        if self._history_index + step < 0:
            self._focus_next_field()
        elif self._history_index + step < len(self._lines):
            self._lines[self._history_index] = self.value
            self._history_index += step
            self.set_text(self._lines[self._history_index])


class SwitchField(Widget, can_focus=True):
    """A field with three values: yes, no, or empty, which lets the project and profile decide."""

    BINDINGS = [
        Binding("space", "cycle", "switch"),
        Binding("enter", "app.focus_next", "next field", show=False),
        Binding("y", "set_text('yes')", "yes", show=False),
        Binding("n", "set_text('no')", "no", show=False),
        Binding("backspace,delete,ctrl+u", "set_text('')", "default", show=False),
    ]

    value = reactive("", init=False)
    placeholder = reactive("")

    class Changed(Message):
        """Posted when the value has changed."""

    def __init__(self, value: str) -> None:
        super().__init__()
        self.set_reactive(SwitchField.value, value)

    def set_text(self, text: str) -> None:
        self.value = text

    def render(self) -> Text:
        palette = current_palette(self.app)
        shown = self.value or self.placeholder or "no"
        box = "[x]" if shown.startswith("yes") else "[ ]"
        text = Text(f"{box} {shown}", palette.text if self.value else palette.muted)
        if self.has_focus:
            text.stylize("reverse", 1, 2)
        return text

    def watch_value(self) -> None:
        self.post_message(self.Changed())

    def on_click(self) -> None:
        self.action_cycle()

    def action_set_text(self, text: str) -> None:
        self.set_text(text)

    def action_cycle(self) -> None:
        """Go to the next value: from empty to the opposite of the default, and round."""
        order = ["", "no", "yes"] if self.placeholder.startswith("yes") else ["", "yes", "no"]
        self.set_text(dict(pairwise(order)).get(self.value, ""))


def _join_script_lines(pasted: str) -> str:
    """Join a pasted script into one shell line, with `;` where a line ended a command."""
    text = re.sub(r"\r\n?", "\n", pasted).strip("\n")
    text = re.sub(r"[ \t]*\\\n\s*", " ", text)
    return re.sub(r"(&&|\|\|?|;|\bdo|\bthen)?[ \t]*\n\s*", lambda m: f"{m[1] or ';'} ", text)
