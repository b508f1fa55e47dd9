"""The screen with the Python stacks of a running job."""

from functools import partial

from rich.segment import Segment
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck.ansi import one_line
from gpudeck.client.asynchronous import connection_of
from gpudeck.client.tunnel import read_stacks
from gpudeck.errors import GpudeckError
from gpudeck_tui.feed import Feed
from gpudeck_tui.text import Line, wrap_hanging
from gpudeck_tui.theme import Palette
from gpudeck_tui.widgets.keys import KeyBar, SequentialKeyScreen
from gpudeck_tui.widgets.pages import Page


class StackScreen(SequentialKeyScreen[None]):
    """Shows where each thread of a job is just now, or what is missing for that."""

    HELP = (
        "Each thread's innermost call comes first. If a stack stays the same when you read it "
        "again, it shows where the job hangs."
    )
    DEFAULT_CSS = "StackScreen Page { height: 1fr; }"
    BINDINGS = [
        Binding("r", "read", "read again", tooltip="Read the stacks again"),
        Binding("y", "copy", "copy", tooltip="Copy the stacks"),
        Binding("escape", "dismiss", "back"),
    ]

    def __init__(self, feed: Feed, job_id: int) -> None:
        super().__init__()
        self._feed = feed
        self._job_id = job_id
        self._text = ""
        self._page = Page(None, f"Stacks of job {job_id}")

    def compose(self) -> ComposeResult:
        yield self._page
        yield KeyBar()

    def on_mount(self) -> None:
        self.action_read()

    def action_read(self) -> None:
        self._page.set_status("reading…")
        self._read()

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self._text)
        self.notify("Copied the stacks.")

    @work(exclusive=True)
    async def _read(self) -> None:
        client = self._feed.client
        try:
            job = await client.job(self._job_id)
            self._text = await read_stacks(connection_of(client), job.id, range(job.nodes))
        except GpudeckError as error:
            self._text = str(error)
        self._page.set_status("")
        self._page.show(partial(_stack_lines, self._text))


def _stack_lines(text: str, width: int, palette: Palette) -> list[Line]:
    """Lay out py-spy's text, with the headings of processes and threads standing out."""
    lines: list[Line] = []
    for line in map(one_line, text.splitlines()):
        words = line.lstrip()
        style = palette.text
        if line.startswith(("Rank ", "Process ")):
            style = palette.strong
        elif line.startswith("Thread "):
            style = palette.accent
        elif line.startswith("Python v"):
            style = palette.muted
        indent = [Segment(" " * (len(line) - len(words)))]
        lines += wrap_hanging(indent, words, style, width) if words else [[]]
    return lines
