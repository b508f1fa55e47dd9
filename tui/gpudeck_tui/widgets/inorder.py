"""Keys that take effect one after the other, however fast they come."""

from typing import TypeVar

from textual import events
from textual.screen import Screen
from textual.widgets import Input

T = TypeVar("T")


class InOrder(Screen[T]):
    """Textual hands a key to the focused widget at once, and looks up its binding later.

    Over a slow link `/text` arrives in one piece, and the `x` would then cancel a job instead of
    going into the filter. The app therefore lets these screens finish each key before the next.
    """

    async def take_key(self, event: events.Key) -> bool:
        if isinstance(self.focused, Input) and event.is_printable and event.character:
            self.focused.replace(event.character, *self.focused.selection)
            return True
        active = self.active_bindings.get(event.key)
        return bool(active and await self.app.run_action(active.binding.action, active.node))
