"""The forms that the timeline opens: one that books cards, and one that plans maintenance."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from rich.segment import Segment
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid, Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from gpudeck import booking_text
from gpudeck.client.asynchronous import AsyncClient
from gpudeck.display import Fact
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.models.base import Problem
from gpudeck.models.booking import Booking
from gpudeck_tui.text import Line, fact_lines, wrap_hanging
from gpudeck_tui.widgets.canvas import LineCanvas
from gpudeck_tui.widgets.keys import KeyBar, SequentialKeyScreen

_TYPING_PAUSE_S = 0.2


class FormField(NamedTuple):
    """One input of a form: the request's field, its label, and what leaving it empty means."""

    name: str
    label: str
    placeholder: str


class Verdict(LineCanvas):
    """Shows the broker's verdict on the form's present values."""

    def __init__(self, fields: Sequence[FormField]) -> None:
        super().__init__()
        self._labels = {field.name: field.label for field in fields}
        self._headline = ""
        self._facts: list[Fact] = []
        self.problems: list[Problem] = []

    def show(self, headline: str, facts: list[Fact], problems: list[Problem]) -> None:
        self._headline, self._facts, self.problems = headline, facts, problems
        self.redraw()

    def refuse(self, error: GpudeckError) -> None:
        self.show("", [], getattr(error, "problems", None) or [Problem(message=str(error))])

    def draw(self, width: int, height: int) -> list[Line]:
        palette = self.palette
        lines = wrap_hanging([], self._headline, palette.good, width) if self._headline else []
        warnings: list[Line] = []
        for problem in self.problems:
            if problem.severity == "error":
                lines += wrap_hanging(
                    [Segment("✗ ", palette.bad)],
                    self._labelled(problem.message),
                    palette.text,
                    width,
                )
            else:
                warnings += wrap_hanging(
                    [Segment("! ", palette.warn)], problem.message, palette.text, width
                )
            for offer in problem.offers:
                lines.append([Segment("  f2 ", palette.key), Segment(offer.label, palette.text)])
        return lines + fact_lines(self._facts, width, palette) + warnings

    def _labelled(self, message: str) -> str:
        """Replace a field's name in a message, as in `start: ...`, with the field's label."""
        name, _, rest = message.partition(": ")
        return f"{self._labels[name]}: {rest}" if name in self._labels else message


class _PeriodForm(ModalScreen[Booking | None], SequentialKeyScreen[Booking | None]):
    """A form for a period on the timeline.

    If the broker refuses, the form stays open with the reason.
    """

    DEFAULT_CSS = """
    _PeriodForm {
        align: center middle;
        & > Vertical {
            width: 88;
            max-width: 100%;
            height: auto;
            padding: 1 2 0 2;
            border: round $primary;
            border-title-style: bold;
            background: $background;
        }
        Grid { grid-size: 4; grid-columns: 8 1fr 8 1fr; grid-gutter: 0 2; }
        Grid { grid-rows: 1; height: auto; }
        Label { color: $text-muted; }
        Verdict { height: 11; margin-top: 1; }
        KeyBar { dock: none; padding: 0; }
    }
    """
    BINDINGS = [
        Binding("tab,down", "app.focus_next", "next field"),
        Binding("shift+tab,up", "app.focus_previous", show=False),
        Binding("escape", "dismiss(None)", "back"),
    ]
    HEADING: ClassVar[str]
    FIELDS: ClassVar[tuple[FormField, ...]]

    def __init__(self, client: AsyncClient, texts: dict[str, str]) -> None:
        super().__init__()
        self._client = client
        self._verdict = Verdict(self.FIELDS)
        self._is_sending = False
        self._inputs = {
            name: Input(texts.get(name), placeholder, compact=True, max_length=500)
            for name, _, placeholder in self.FIELDS
        }

    def compose(self) -> ComposeResult:
        with Vertical() as frame:
            frame.border_title = self.HEADING
            with Grid():
                for field in self.FIELDS:
                    yield Label(field.label)
                    yield self._inputs[field.name]
            yield self._verdict
            yield KeyBar()

    @on(Input.Submitted)
    async def action_send(self) -> None:
        if self._is_sending:
            return
        self._is_sending = True
        try:
            self.dismiss(await self._send())
        except GpudeckError as error:
            self._verdict.refuse(error)
            self._is_sending = False

    def _values(self) -> dict[str, Any]:
        """Return the fields that are filled in, as typed. The request's model reads them."""
        texts = {name: field.value.strip() for name, field in self._inputs.items()}
        return {name: text for name, text in texts.items() if text}

    @abstractmethod
    async def _send(self) -> Booking:
        """Have the broker make what the form describes."""


class BookingForm(_PeriodForm):
    """Books cards, and shows the broker's dry run of the booking as the user types."""

    HEADING = "Book GPUs"
    FIELDS = (
        FormField("gpus", "GPUs", "on each host"),
        FormField("host", "Host", "any with free GPUs"),
        FormField("start", "From", "earliest, or fri 09:00"),
        FormField("duration_s", "For", "8h, 2d"),
        FormField("project", "Project", "only your own jobs"),
        FormField("reason", "Reason", ""),
        FormField("vram_gb", "VRAM", "any size"),
        FormField("gpu_model", "Model", "any"),
        FormField("nodes", "Nodes", "1"),
        FormField("owner", "Owner", "you"),
    )
    BINDINGS = [
        Binding("enter,ctrl+s", "send", "book", priority=True),
        Binding("f2", "take_offer", show=False),
    ]

    def on_mount(self) -> None:
        self._preflight()

    @on(Input.Changed)
    def _changed(self) -> None:
        self._preflight()

    def action_take_offer(self) -> None:
        """Fill in the start or the length that the broker suggests."""
        for problem in self._verdict.problems:
            for offer in problem.offers:
                for name, text in booking_text.offer_texts(offer).items():
                    self._inputs[name].value = text
                    self._inputs[name].cursor_position = len(text)

    @work(exclusive=True)
    async def _preflight(self) -> None:
        await asyncio.sleep(_TYPING_PAUSE_S)
        try:
            answer = await self._client.preflight_booking(**self._values())
        except GpudeckError as error:
            self._verdict.refuse(error)
            return
        headline = "✓ The GPUs can be booked." if answer.ok else ""
        self._verdict.show(headline, booking_text.preflight_facts(answer), answer.problems)

    async def _send(self) -> Booking:
        return await self._client.book(**self._values())


class MaintenanceForm(_PeriodForm):
    """Plans an outage of a host or of one card."""

    DEFAULT_CSS = "MaintenanceForm > Vertical > Verdict { height: 4; }"
    HEADING = "Plan maintenance"
    FIELDS = (
        FormField("at", "From", "now, or fri 09:00"),
        FormField("duration_s", "For", "until undrained"),
        FormField("host", "Host", ""),
        FormField("gpu", "GPU", "the whole host"),
        FormField("reason", "Reason", ""),
    )
    BINDINGS = [Binding("enter,ctrl+s", "send", "plan", priority=True)]

    async def _send(self) -> Booking:
        values: dict[str, Any] = {"at": "now"} | self._values()
        if "host" not in values:
            raise BadValue("Name the host.")
        host = values.pop("host")
        await self._client.drain(host, **values)
        return booking_text.newest_maintenance(await self._client.bookings(), host)
