"""The dialog in which a person chooses where the broker sends news of their jobs."""

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widgets import Checkbox, Input, Static

from gpudeck.client.asynchronous import AsyncClient
from gpudeck.display import describe_notify_target
from gpudeck.errors import GpudeckError
from gpudeck.models.access import NotifyTarget
from gpudeck_tui.text import literal_text
from gpudeck_tui.widgets.dialogs import InputDialog

_HINT = "Enter saves the URL; type 'off' to stop notifications. Esc goes back."


class NotifyDialog(InputDialog[None]):
    """Shows the present target, and stays open with the reason if the broker refuses a new one."""

    DEFAULT_CSS = "NotifyDialog #hint { margin-top: 1; }"
    BINDINGS = [Binding("tab,shift+tab", "app.focus_next", show=False)]

    def __init__(self, client: AsyncClient, target: NotifyTarget) -> None:
        super().__init__()
        self._client = client
        self._target = target

    def compose(self) -> ComposeResult:
        target = self._target
        with Vertical():
            yield Static("Where should notifications about your jobs go?", id="title")
            yield Static(literal_text(f"{describe_notify_target(target)} {target.fault or ''}"))
            yield Input(placeholder="SCHEME://HOST/PATH", compact=True)
            yield Checkbox("Only failures", target.only_failures, compact=True)
            yield Static(_HINT, id="hint")

    @on(Input.Submitted)
    async def _save(self, event: Input.Submitted) -> None:
        url = event.value.strip()
        only_failures = self.query_one(Checkbox).value
        try:
            target = await self._client.set_notify_target(
                None if url == "off" else url, only_failures=only_failures
            )
        except GpudeckError as error:
            self.show_error(str(error))
        else:
            self.app.notify(describe_notify_target(target))
            self.dismiss(None)
