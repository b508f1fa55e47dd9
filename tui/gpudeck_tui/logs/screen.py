"""One job's log on a screen of its own."""

from textual.app import ComposeResult
from textual.binding import Binding

from gpudeck_tui.actions import ActionSender, JobActionScreen
from gpudeck_tui.feed import CachedRow, Feed
from gpudeck_tui.logs.pane import LogPane
from gpudeck_tui.preferences import Preferences
from gpudeck_tui.widgets.dialogs import Prompt
from gpudeck_tui.widgets.keys import KeyBar


class LogScreen(JobActionScreen):
    """A log pane that fills the terminal. The keys that act on jobs act on its job."""

    BINDINGS = [Binding("escape", "dismiss", "back")]

    def __init__(
        self, feed: Feed, sender: ActionSender, preferences: Preferences, job_id: int
    ) -> None:
        super().__init__(feed, sender)
        self._preferences = preferences
        self._job_id = job_id

    def compose(self) -> ComposeResult:
        yield LogPane(self._feed, self._preferences, None, "Log", self._job_id)
        yield KeyBar()
        yield Prompt()

    def on_mount(self) -> None:
        self.set_interval(1, self.query_one(LogPane).redraw)

    def targets(self) -> list[CachedRow]:
        row = self._feed.jobs.get(self._job_id)
        return [row] if row else []
