"""Takes the pictures in this folder from the real cockpit on the demo's fleet."""

import argparse
import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

import report
from render import ScreenRenderer, open_renderer
from textual.pilot import Pilot

from gpudeck import AsyncClient
from gpudeck_cli.demo.fleet import DemoFleet, demo_fleet
from gpudeck_tui.app import Cockpit
from gpudeck_tui.feed import Feed

VIEWER = "ana"


class SceneDriver:
    """Drives one running cockpit, and saves pictures of it."""

    def __init__(
        self, app: Cockpit, pilot: Pilot[None], renderer: ScreenRenderer, folder: Path
    ) -> None:
        self._app = app
        self._pilot = pilot
        self._renderer = renderer
        self._folder = folder

    async def press(self, *keys: str) -> None:
        await self._pilot.press(*keys)

    async def select(self, words: str, state: str) -> None:
        """Wait for a job whose command has the words, and put the cursor on that job."""

        def find() -> int | None:
            rows = self._app.feed.jobs.values()
            return next(
                (row.id for row in rows if words in row.command and row.state == state), None
            )

        self._app.dashboard.reveal(await wait_until(find, f"a {state} job with {words!r}"))

    async def capture(self, name: str, settle_s: float = 3) -> None:
        """Let the screen fill with data, and save it as `name`.png."""
        await asyncio.sleep(settle_s)
        self._app.clear_notifications()
        await self._pilot.pause()
        await self._renderer.capture(self._app, self._folder / f"{name}.png")
        print(self._folder / f"{name}.png")


async def wait_until(find: Callable[[], int | None], what: str) -> int:
    deadline = time.monotonic() + 180
    while (found := find()) is None:
        if time.monotonic() > deadline:
            raise SystemExit(f"The demo never had {what}.")
        await asyncio.sleep(0.2)
    return found


async def capture_scenes(fleet: DemoFleet, folder: Path) -> None:
    """Run each scene in a cockpit of its own, at the scene's terminal size."""
    async with AsyncClient(fleet.url, fleet.token) as client, open_renderer(scale=2) as renderer:
        for scene, size in SCENES:
            app = Cockpit(Feed(client), fleet.home)
            async with app.run_test(size=size) as pilot:
                await scene(SceneDriver(app, pilot, renderer, folder))


async def dashboard(cockpit: SceneDriver) -> None:
    await cockpit.select("finetune.py", "running")
    await cockpit.capture("dashboard")
    await cockpit.select("train.py --model", "running")
    await cockpit.press("ctrl+t", "2", "j")
    await cockpit.capture("light")
    await cockpit.press("ctrl+t")


async def small_terminal(cockpit: SceneDriver) -> None:
    await cockpit.select("train.py --model", "running")
    await cockpit.capture("80x24")


async def logs(cockpit: SceneDriver) -> None:
    await cockpit.select("train.py --model", "running")
    await cockpit.press("L")
    await cockpit.select("finetune.py", "running")
    await asyncio.sleep(1)
    await cockpit.press("l", "z", "/", *"warning", "enter")
    await cockpit.capture("logs")


async def job_and_worker(cockpit: SceneDriver) -> None:
    await cockpit.select("--batch-size", "failed")
    await cockpit.press("enter")
    await cockpit.capture("job")
    await cockpit.press("escape", "2", "enter")
    await cockpit.capture("resources")


async def timeline(cockpit: SceneDriver) -> None:
    await cockpit.select("train.py --model", "running")
    await cockpit.press("t")
    await cockpit.capture("timeline")


async def form(cockpit: SceneDriver) -> None:
    await cockpit.select("finetune.py", "running")
    await cockpit.press("n", *"python train.py --model vit-l --epochs 30", "tab", "tab", *"30G")
    await cockpit.capture("form")


SCENES = (
    (dashboard, (160, 40)),
    (small_terminal, (80, 24)),
    (logs, (170, 34)),
    (job_and_worker, (156, 44)),
    (timeline, (150, 32)),
    (form, (130, 24)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    parser.add_argument("--warm-s", type=float, default=125, help="how long the demo runs first")
    parser.add_argument("--no-report", action="store_true", help="leave report.png as it is")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if not options.no_report:
        report.main()
    with demo_fleet() as fleet:
        # The form shows the folder, the user and the environment that it is opened in.
        os.chdir(fleet.home.state_dir / "work")
        os.environ.update(USER=VIEWER, LOGNAME=VIEWER)
        os.environ.pop("NO_COLOR", None)
        os.environ["PATH"] = f"{Path.cwd() / 'bin'}{os.pathsep}{os.environ['PATH']}"
        time.sleep(options.warm_s)
        asyncio.run(capture_scenes(fleet, folder))


if __name__ == "__main__":
    main()
