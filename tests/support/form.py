"""Fills in the cockpit's submit form."""

from textual import events

from gpudeck_tui.submit.screen import SubmitScreen
from gpudeck_tui.submit.widgets import OptionsPanel


async def open_form(cockpit, key="n"):
    await cockpit.press(key)
    await cockpit.wait_until(
        lambda: isinstance(cockpit.app.screen, SubmitScreen) and cockpit.app.focused
    )


async def paste(cockpit, text):
    """Paste text into the focused field, which is quicker than typing it."""
    cockpit.app.post_message(events.Paste(text))
    await cockpit.pilot.pause()


async def fill(cockpit, cmd=None, **texts):
    """Paste a command, and replace the text of each named field."""
    if cmd:
        await paste(cockpit, cmd)
    for field, text in texts.items():
        await cockpit.app.screen.query_one(OptionsPanel).go_to(field)
        await cockpit.press("ctrl+u")
        await paste(cockpit, text)


async def submit(cockpit):
    await cockpit.press("ctrl+s")
    await cockpit.wait_until(
        lambda: not isinstance(cockpit.app.screen, SubmitScreen), "the form to close"
    )
