"""One job's log on a screen of its own."""

from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck_tui.acting import JobKeys
from gpudeck_tui.feed import Feed, Row
from gpudeck_tui.logs.pane import LogPane
from gpudeck_tui.widgets.keybar import KeyBar
from gpudeck_tui.widgets.prompt import Prompt


class LogScreen(JobKeys):
    BINDINGS = [Binding("escape", "dismiss", "back")]

    def __init__(self, feed: Feed, job_id: int) -> None:
        super().__init__()
        self._feed, self._job_id = feed, job_id

    def compose(self) -> ComposeResult:
        yield LogPane(self._feed, self.cockpit.preferences, None, "Log", self._job_id)
        yield KeyBar()
        yield Prompt()

    def on_mount(self) -> None:
        self.set_interval(1, self.query_one(LogPane).redraw)

    def targets(self) -> list[Row]:
        row = self._feed.jobs.get(self._job_id)
        return [row] if row else []
