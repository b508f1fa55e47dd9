"""Drives the real cockpit by keys and clicks, and reads its screen."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

from textual._xterm_parser import XTermParser

from gpudeck import AsyncClient
from gpudeck_tui.app import Cockpit
from gpudeck_tui.feed import Feed

TIMEOUT_S = 30
_KEY_CODES = {"enter": "\r", "tab": "\t", "ctrl+s": "\x13"}


class CockpitDriver:
    """Does and sees what a user at the terminal can."""

    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app
        self.feed = pilot.app.feed

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        await self.pilot.press(*text)

    async def send_at_once(self, *keys):
        """Send keys all at once, as over a slow link. What is not the name of a key is typed."""
        data = "".join(_KEY_CODES.get(key, key) for key in keys)
        parser = XTermParser()
        for event in [*parser.feed(data), *parser.feed("")]:
            self.app.post_message(event)
        await self.pilot.pause(0.01)

    async def click(self, text, **options):
        """Click the first place where `text` shows."""
        await self.wait_for_text(text)
        lines = self.text().splitlines()
        y = next(y for y, line in enumerate(lines) if text in line)
        await self.pilot.click(offset=(lines[y].index(text), y), **options)

    def pane(self, selector):
        """Return the text of one widget, such as "#queue"."""
        x, y, width, height = self.app.screen.query_one(selector).region
        return "\n".join(line[x : x + width] for line in self.text().splitlines()[y : y + height])

    def text(self):
        """Return the whole screen as drawn, with dialogs and toasts."""
        strips = self.app.screen._compositor.render_strips()
        return "\n".join(strip.text.rstrip() for strip in strips)

    def line_with(self, text):
        return next((line for line in self.text().splitlines() if text in line), "")

    async def wait_until(self, condition, what="the condition"):
        """Wait for `condition`, which may be async, and return its first true value."""
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            assert time.monotonic() < deadline, f"Waited in vain for {what}:\n{self.text()}"
            await asyncio.sleep(0.04)

    async def wait_for_text(self, *texts):
        await self.wait_until(lambda: all(text in self.text() for text in texts), repr(texts))

    async def wait_for_no_text(self, text):
        await self.wait_until(lambda: text not in self.text(), f"{text!r} to go")


@asynccontextmanager
async def open_cockpit(broker, *, size=(120, 40), token=None, home=None):
    """Run a cockpit on `broker` (which has .url, .token and .home), once its snapshot is in."""
    async with AsyncClient(broker.url, token or broker.token) as client:
        app = Cockpit(Feed(client), home or broker.home)
        async with app.run_test(size=size, notifications=True) as pilot:
            cockpit = CockpitDriver(pilot)
            await cockpit.wait_until(
                lambda: not app.feed.loading or app.feed.problem, "the snapshot"
            )
            await pilot.pause()
            yield cockpit
