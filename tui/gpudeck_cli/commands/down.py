"""Stop the broker and agent that run in the background. Running jobs go on.

Their output and exit codes are collected when the two start again.
"""

from argparse import Namespace
from contextlib import suppress

from gpudeck.client.blocking import client_of
from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck.models.job import JobPage
from gpudeck.units import plural
from gpudeck_cli.local import places, setup
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.jobs import label
from gpudeck_cli.terminal import line

EXAMPLES = "gpudeck down"

_MOST_NAMED = 20


def arguments(parser: Parser) -> None:
    return None


def run(args: Namespace) -> None:
    home = Home.find()
    with places.alone(home):
        running = _running(home)
        # The broker goes first, so that it hands out no job that goes unmentioned.
        roles: list[places.Role] = ["broker", "agent"]
        stopped = [role for role in roles if places.claim(home, role).stop_holder()]
        by_hand = places.broker_runs(home)
    if stopped:
        line(f"Stopped the local {' and '.join(stopped)}.")
    if by_hand:
        line("The broker was started by hand or as a service; stop it there.")
    elif not stopped:
        line("The local broker and agent are not running.")
    if running and running.total:
        line(f"{plural(running.total, 'job')} will keep running; `gpudeck up` takes them back:")
        for job in reversed(running.jobs):
            line(f"  {job.id}  {label(job)}")
        if running.total > len(running.jobs):
            line(f"  and {running.total - len(running.jobs):,} more")


def _running(home: Home) -> JobPage | None:
    if places.claim(home, "broker").holder() is not None:
        with suppress(GpudeckError), client_of(setup.as_admin(home), timeout_s=3) as client:
            return client.jobs(states=["assigned", "running"], limit=_MOST_NAMED)
    return None
