"""Fills in the cockpit's submit form."""

from textual import events

from gpudeck_tui.submit.screen import SubmitScreen
from gpudeck_tui.submit.widgets import OptionsPanel


async def open_form(seat, key="n"):
    await seat.press(key)
    await seat.until(lambda: isinstance(seat.app.screen, SubmitScreen) and seat.app.focused)


async def paste(seat, text):
    """Quicker than typing it."""
    seat.app.post_message(events.Paste(text))
    await seat.pilot.pause()


async def fill(seat, cmd=None, **texts):
    if cmd:
        await paste(seat, cmd)
    for field, text in texts.items():
        await seat.app.screen.query_one(OptionsPanel).go_to(field)
        await seat.press("ctrl+u")
        await paste(seat, text)


async def submit(seat):
    await seat.press("ctrl+s")
    await seat.until(lambda: not isinstance(seat.app.screen, SubmitScreen), "the form to close")
