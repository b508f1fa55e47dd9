"""Draws what a Textual app shows as a PNG, through headless Chromium."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image
from playwright.async_api import Page, async_playwright
from rich.cells import cell_len
from rich.segment import Segment
from rich.terminal_theme import TerminalTheme
from textual.app import App

# Each character gets a cell of its own, as in a terminal, whichever font has its glyph.
_PAGE = """
<style>
  body {{ margin: 0; }}
  main {{ width: max-content; padding: 10px; background: {background}; white-space: pre;
         font: 15px/17px "DejaVu Sans Mono", Symbola, monospace; }}
  div {{ height: 17px; display: flex; }}
  i {{ font-style: inherit; width: 9px; flex: none; text-align: center; }}
  i.wide {{ width: 18px; }}
  span {{ display: flex; }}
</style>
<main>{rows}</main>
"""


class ScreenRenderer:
    """Saves an app's screen as a PNG, using one browser page."""

    def __init__(self, page: Page) -> None:
        self._page = page

    async def capture(self, app: App[Any], path: Path) -> None:
        await self._page.set_content(_html(app))
        picture = Image.open(BytesIO(await self._page.locator("main").screenshot()))
        # A terminal has few colours, and a palette makes the file a third of the size.
        picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


@asynccontextmanager
async def open_renderer(scale: float = 1) -> AsyncIterator[ScreenRenderer]:
    """Start headless Chromium, and yield a renderer. `scale` is the pixel density."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield ScreenRenderer(await browser.new_page(device_scale_factor=scale))
        await browser.close()


def _html(app: App[Any]) -> str:
    strips = app.screen._compositor.render_strips()
    theme = app.ansi_theme
    rows = "".join(f"<div>{''.join(_span(s, theme) for s in strip)}</div>" for strip in strips)
    return _PAGE.format(background=app.current_theme.background, rows=rows)


def _span(segment: Segment, theme: TerminalTheme) -> str:
    cells = []
    for character in segment.text:
        tag = "<i class=wide>" if cell_len(character) == 2 else "<i>"
        cells.append(f"{tag}{escape(character)}</i>")
    style = segment.style.get_html_style(theme) if segment.style else ""
    return f'<span style="{style}">{"".join(cells)}</span>'
