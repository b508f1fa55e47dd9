"""The main screens, pinned as text. After a change on purpose: `pytest --snapshot-update`."""

import time
from contextlib import asynccontextmanager

import pytest

from gpudeck.home import Home
from gpudeck_tui.app import Cockpit
from gpudeck_tui.feed import Feed
from gpudeck_tui.preferences import Preferences, load_preferences
from tests.support.cockpit import CockpitDriver
from tests.support.frozen_cluster import FrozenClient


@pytest.fixture(autouse=True)
def _same_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.delenv("NO_COLOR", raising=False)
        patch.delenv("COLORFGBG", raising=False)
        time.tzset()
        yield
    time.tzset()


@asynccontextmanager
async def frozen_cockpit(folder, size=(120, 36)):
    app = Cockpit(Feed(FrozenClient(), clock=lambda: 0), Home.at(folder))
    async with app.run_test(size=size) as pilot:
        cockpit = CockpitDriver(pilot)
        await cockpit.wait_for_text("42%", "2052/5005", "2 failed", "queue empty")
        yield cockpit


@pytest.mark.parametrize("size", [(80, 24), (120, 36), (200, 60)], ids=str)
async def test_dashboard(tmp_path, size, snapshot):
    async with frozen_cockpit(tmp_path, size) as cockpit:
        assert cockpit.text() == snapshot


async def test_help_is_for_the_focused_pane(tmp_path, snapshot):
    async with frozen_cockpit(tmp_path) as cockpit:
        await cockpit.press("2", "?")
        await cockpit.wait_for_text("Help: Workers", "Quit")
        assert cockpit.text() == snapshot


async def test_no_size_of_terminal_breaks_it(tmp_path):
    async with frozen_cockpit(tmp_path) as cockpit:
        for size in [(1, 1), (13, 9), (40, 12), (64, 20), (400, 100)]:
            await cockpit.pilot.resize_terminal(*size)
            await cockpit.send_at_once("wj2vj3wk1")
        await cockpit.pilot.resize_terminal(80, 24)
        await cockpit.wait_for_text("1 Queue", "2 Workers", "3 Log", "resnet50")


async def test_the_palette_runs_a_command_and_the_choice_is_kept(tmp_path):
    async with frozen_cockpit(tmp_path) as cockpit:
        await cockpit.press("ctrl+p")
        await cockpit.wait_for_text("Open the timeline")
        await cockpit.send_at_once("dark and light")
        await cockpit.wait_for_no_text("Open the timeline")
        await cockpit.wait_for_text("Switch between dark and light")
        await cockpit.press("enter")
        await cockpit.wait_until(lambda: cockpit.app.theme == "light")
    async with frozen_cockpit(tmp_path) as cockpit:
        assert cockpit.app.screen.get_style_at(5, 10).bgcolor.get_truecolor().red > 200


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"format": 2}', b'{"theme": "x"}'])
def test_unreadable_preferences_are_ignored(tmp_path, content):
    (tmp_path / "cockpit").mkdir()
    (tmp_path / "cockpit" / "view.json").write_bytes(content)
    assert load_preferences(Home.at(tmp_path)) == Preferences()


async def test_no_color_leaves_every_colour_to_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with frozen_cockpit(tmp_path) as cockpit:
        await cockpit.press("ctrl+t")
        strips = cockpit.app.screen._compositor.render_strips()
        styles = {segment.style for strip in strips for segment in strip if segment.style}
        colours = {colour for style in styles for colour in (style.color, style.bgcolor) if colour}
        assert all(colour.is_default for colour in colours)
        assert any(style.reverse for style in styles)
        await cockpit.wait_for_text("✗ failed", "‖ held", "! idle", "stale")


async def test_the_palette_reaches_into_other_panes(tmp_path):
    async with frozen_cockpit(tmp_path) as cockpit:
        await cockpit.press("ctrl+p")
        await cockpit.wait_for_text("Drain a host or GPU")
        await cockpit.send_at_once("search the selected")
        await cockpit.wait_for_no_text("Drain a host or GPU")
        await cockpit.wait_for_text("Search the selected job's log")
        await cockpit.press("enter")
        await cockpit.wait_for_text("Search /")


@pytest.mark.parametrize(("typed", "meant"), [("stat:failed", "state"), ("state:faild", "failed")])
async def test_a_mistyped_filter_gets_a_suggestion(tmp_path, typed, meant):
    async with frozen_cockpit(tmp_path, (80, 24)) as cockpit:
        await cockpit.send_at_once(f"/{typed}")
        await cockpit.wait_for_text(f"(did you mean '{meant}'?)")
