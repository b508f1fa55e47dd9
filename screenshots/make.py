"""Takes the pictures in this folder from the real cockpit on the demo's fleet."""

import argparse
import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

import report
from render import Camera, camera
from textual.pilot import Pilot

from gpudeck import AsyncClient
from gpudeck_cli.demo.fleet import DemoFleet, demo_fleet
from gpudeck_tui.app import Cockpit
from gpudeck_tui.feed import Feed

VIEWER = "ana"


class Sitting:
    def __init__(self, app: Cockpit, pilot: Pilot[None], lens: Camera, folder: Path) -> None:
        self._app, self._pilot, self._lens, self._folder = app, pilot, lens, folder

    async def press(self, *keys: str) -> None:
        await self._pilot.press(*keys)

    async def select(self, words: str, state: str) -> None:
        """Waits for a job whose command has the words, and puts the cursor on it."""

        def find() -> int | None:
            rows = self._app.feed.jobs.values()
            return next((r.id for r in rows if words in r.command and r.state == state), None)

        self._app.dashboard.reveal(await until(find, f"a {state} job with {words!r}"))

    async def shoot(self, name: str, settle_s: float = 3) -> None:
        await asyncio.sleep(settle_s)
        self._app.clear_notifications()
        await self._pilot.pause()
        await self._lens.shoot(self._app, self._folder / f"{name}.png")
        print(self._folder / f"{name}.png")


async def until(find: Callable[[], int | None], what: str) -> int:
    deadline = time.monotonic() + 180
    while (found := find()) is None:
        if time.monotonic() > deadline:
            raise SystemExit(f"The demo never had {what}.")
        await asyncio.sleep(0.2)
    return found


async def take_all(fleet: DemoFleet, folder: Path) -> None:
    async with AsyncClient(fleet.url, fleet.token) as client, camera(scale=2) as lens:
        for scene, size in SCENES:
            app = Cockpit(Feed(client), fleet.home)
            async with app.run_test(size=size) as pilot:
                await scene(Sitting(app, pilot, lens, folder))


async def dashboard(seat: Sitting) -> None:
    await seat.select("finetune.py", "running")
    await seat.shoot("dashboard")
    await seat.select("train.py --model", "running")
    await seat.press("ctrl+t", "2", "j")
    await seat.shoot("light")
    await seat.press("ctrl+t")


async def small(seat: Sitting) -> None:
    await seat.select("train.py --model", "running")
    await seat.shoot("80x24")


async def logs(seat: Sitting) -> None:
    await seat.select("train.py --model", "running")
    await seat.press("L")
    await seat.select("finetune.py", "running")
    await asyncio.sleep(1)
    await seat.press("l", "z", "/", *"warning", "enter")
    await seat.shoot("logs")


async def views(seat: Sitting) -> None:
    await seat.select("--batch-size", "failed")
    await seat.press("enter")
    await seat.shoot("job")
    await seat.press("escape", "2", "enter")
    await seat.shoot("resources")


async def timeline(seat: Sitting) -> None:
    await seat.select("train.py --model", "running")
    await seat.press("t")
    await seat.shoot("timeline")


async def form(seat: Sitting) -> None:
    await seat.select("finetune.py", "running")
    await seat.press("n", *"python train.py --model vit-l --epochs 30", "tab", "tab", *"30G")
    await seat.shoot("form")


SCENES = (
    (dashboard, (160, 40)),
    (small, (80, 24)),
    (logs, (170, 34)),
    (views, (156, 44)),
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
        asyncio.run(take_all(fleet, folder))


if __name__ == "__main__":
    main()
