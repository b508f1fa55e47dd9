"""One module for each command, named after it and imported only when it is run.

To add a command, write its module and give it a line in `GROUPS`.
"""

from argparse import Namespace
from importlib import import_module
from typing import Protocol, cast

from gpudeck_cli.parser import Parser

GROUPS = {
    "Run jobs": {
        "submit": "Queue a command, or an array of them",
        "wait": "Wait for jobs to end, and exit with their code",
        "logs": "Print or follow a job's output",
        "fetch": "Bring back the files that a job wrote",
    },
    "Look": {
        "list": "List jobs",
        "status": "Show a job or an array in full",
        "why": "Explain what a job waits for, by host and card",
        "workers": "List the hosts and their cards",
        "events": "List what has happened",
        "usage": "Add up GPU hours, waits and failures",
        "report": "Write a timeline and resource curves as one HTML page",
    },
    "Change jobs": {
        "cancel": "Stop jobs, or take them out of the queue",
        "hold": "Keep queued jobs from starting",
        "release": "Let held jobs start",
        "edit": "Change queued jobs, or extend or rename running ones",
        "rerun": "Queue jobs again as new ones",
        "preempt": "Stop running jobs and put them back in the queue",
        "signal": "Send a signal to running jobs",
        "adopt": "Count a process from outside the queue as a job",
    },
    "Run the fleet": {
        "up": "Start the local broker and agent in the background",
        "down": "Stop the local broker and agent",
        "broker": "Run a broker in the foreground",
        "agent": "Run this host's agent in the foreground",
        "fleet": "Add or upgrade machines over ssh, and compare their versions",
        "service": "Run the broker and agent as systemd user services",
        "drain": "Start no more jobs on a host or a card",
        "undrain": "Use a drained host or card again",
        "forget": "Delete a silent worker and give up its jobs",
        "token": "Create, list and revoke tokens",
        "backup": "Copy the broker's data into a folder, while it runs",
        "restore": "Put a backup into an empty database",
        "move": "Move the broker's data from SQLite to PostgreSQL",
    },
    "More": {
        "login": "Save a broker's URL and your token for this terminal",
        "doctor": "Check this machine's set-up, and say how to mend each fault",
        "mcp": "Serve the queue to an AI agent",
        "demo": "Open the cockpit on a throwaway fleet with simulated GPUs",
        "completion": "Print the tab-completion script for a shell",
    },
}
SUMMARIES = {verb: text for group in GROUPS.values() for verb, text in group.items()}
# What other queues call these. They are only suggested, since an alias would have to last.
ELSEWHERE = {
    **dict.fromkeys(("run", "add", "sbatch", "srun"), "submit"),
    **dict.fromkeys(("ls", "ps", "jobs", "queue", "squeue"), "list"),
    **dict.fromkeys(("kill", "stop", "rm", "scancel"), "cancel"),
    **dict.fromkeys(("hosts", "nodes", "gpus", "sinfo"), "workers"),
    **dict.fromkeys(("show", "info"), "status"),
    **dict.fromkeys(("tail", "follow"), "logs"),
    **dict.fromkeys(("retry", "restart"), "rerun"),
    "audit": "events",
    "delete-worker": "forget",
}


class Command(Protocol):
    """What a command's module holds. Its docstring is the text of its `--help`."""

    EXAMPLES: str

    def arguments(self, parser: Parser) -> None: ...

    def run(self, args: Namespace) -> int | None:
        """Returns the exit code, or None for 0. A GpudeckError is shown as its sentence."""


def load(verb: str) -> Command:
    return cast(Command, import_module(f"{__name__}.{verb}"))


def declare(verb: str, parser: Parser) -> Command:
    command = load(verb)
    parser.describe(command.__doc__ or "", command.EXAMPLES)
    command.arguments(parser)
    parser.add_url()
    return command
