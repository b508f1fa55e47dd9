"""Start this user's broker and agent in the background, if they are down.

Other commands do so too when no URL is set. The agent uses only the cards in CUDA_VISIBLE_DEVICES,
if that is set. That and the flags are kept for later starts. New ones restart the agent, and its
jobs go on.
"""

import os
from argparse import Namespace

from gpudeck.client.blocking import client_of
from gpudeck.connection import configured_url
from gpudeck.home import Home
from gpudeck.version import __version__
from gpudeck_cli.commands.agent import add_worker_flags
from gpudeck_cli.local import agent, places, setup
from gpudeck_cli.parser import Parser
from gpudeck_cli.show.workers import offer
from gpudeck_cli.terminal import line, warn

EXAMPLES = """
gpudeck up
gpudeck up --cpus 4 --simulate-gpus 24G,24G
"""


def arguments(parser: Parser) -> None:
    add_worker_flags(parser)
    parser.add_argument("--reset", action="store_true", help="forget what was given before")


def run(args: Namespace) -> None:
    home = Home.find()
    given = agent.Flags(
        name=args.name,
        cpus=args.cpus,
        tags=args.tags,
        simulate_gpus=args.simulate_gpus,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    kept = agent.Flags() if args.reset else agent.last_flags(home)
    flags = kept.model_copy(update=given.model_dump(exclude_defaults=True))
    started = setup.bring_up(home, flags)
    if started.agent_fault:
        raise started.agent_fault
    name = agent.worker_name(home, agent.last_flags(home))
    with client_of(setup.as_admin(home)) as client:
        line(f"The broker {_verb(started.broker)} at {client.url}.")
        for worker in client.workers():
            if worker.host == name:
                line(f"The agent {_verb(started.agent)} as {name}, with {offer(worker)}.")
                for warning in worker.warnings:
                    warn(warning)
        if flags != given:
            line("It keeps settings from an earlier `gpudeck up`; --reset forgets them.")
        line(f"Their logs are in {places.folder(home)}.")
        if (version := client.health().version) != __version__:
            warn(f"The broker is version {version}; restart it (`gpudeck down`) for {__version__}.")
        if (other := args.url or configured_url(home)) and other != client.url:
            warn(f"Other commands go to {other}; unset GPUDECK_URL or `url` to use this broker.")


def _verb(started: bool) -> str:
    return "started" if started else "is running"
