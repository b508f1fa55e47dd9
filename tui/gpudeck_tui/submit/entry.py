"""A field with its label, its help where there is room, and under it any problem."""

from collections.abc import Sequence

from rich.segment import Segment
from textual import events, on
from textual.geometry import Size

from gpudeck.ansi import one_line
from gpudeck.models.base import Problem
from gpudeck.submitting.options import Option
from gpudeck_tui.job.layout import hanging
from gpudeck_tui.submit.fields import default_text
from gpudeck_tui.submit.inputs import SwitchField, TextField
from gpudeck_tui.text import Line, clip, fit
from gpudeck_tui.widgets.canvas import Canvas

_LABEL_WIDTH = 14
_LEAST_HELP = 30
_ROOMY = 80


class Entry(Canvas):
    """It draws all but the field itself: each further widget would slow the form's opening."""

    DEFAULT_CSS = f"Entry {{ height: auto; & > * {{ margin-left: {_LABEL_WIDTH}; }} }}"

    def __init__(self, option: Option, text: str) -> None:
        self.option = option
        self.field = SwitchField(text) if option.is_switch else TextField(text)
        self.field.placeholder = default_text(option)
        self._problems: Sequence[Problem] = ()
        super().__init__()
        self.compose_add_child(self.field)

    def note(self, problems: Sequence[Problem]) -> None:
        if list(problems) != list(self._problems):
            self._problems = problems
            self.redraw()
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return 1 + len(self._note(width))

    def draw(self, width: int, height: int) -> list[Line]:
        ink = self.palette
        style = ink.bad if self._is_wrong else ink.key if self.field.has_focus else ink.muted
        taken = _LABEL_WIDTH + self.field.outer_size.width + 2
        about = clip(self.option.help, width - taken) * (width - taken >= _LEAST_HELP)
        first = [Segment(fit(self.option.label, taken), style), Segment(about, ink.muted)]
        return [first, *self._note(width)]

    def on_click(self) -> None:
        self.field.focus()

    @on(events.DescendantFocus)
    @on(events.DescendantBlur)
    def _focus_moved(self) -> None:
        self.redraw()
        if self._problems:
            self.refresh(layout=True)

    @property
    def _is_wrong(self) -> bool:
        return any(problem.severity == "error" for problem in self._problems)

    def _note(self, width: int) -> list[Line]:
        """In full only at the cursor; the preflight has them all."""
        if not self._problems:
            return []
        mark, style = ("✗ ", self.palette.bad) if self._is_wrong else ("! ", self.palette.warn)
        said = " ".join(p.message.removeprefix(f"{self.option.label}: ") for p in self._problems)
        lead = " " * _LABEL_WIDTH * (width >= _ROOMY) + mark
        if not self.field.has_focus:
            said = clip(one_line(said), width - len(lead))
        return hanging([Segment(lead, style)], said, style, width)
