"""The subcommands of `gpudeck`: the list of them, their base class, and how one is loaded.

Only the module of the subcommand that runs is imported. To add `gpudeck foo`, write a `FooCommand`
in the module where it belongs, and give it an entry in `GROUPS`.
"""

import inspect
import textwrap
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from typing import NamedTuple

from gpudeck_cli.parser import Parser


class Command(ABC):
    """A subcommand. The docstring of a subclass is the text of its `--help`."""

    examples: str
    """Command lines for the end of `--help`, one a line."""

    def add_arguments(self, parser: Parser) -> None:  # noqa: B027 (not every command has any)
        """Declare the command's flags and operands. Every command is also given --url."""

    def read(self, parser: Parser, words: Sequence[str], into: Namespace) -> Namespace:
        """Parse the words that follow the command's name."""
        return parser.read(words, into)

    @abstractmethod
    def run(self, args: Namespace) -> int | None:
        """Carry out the command, and return its exit code or None for 0.

        A `GpudeckError` is shown to the user as its message, with no traceback.
        """


class CommandEntry(NamedTuple):
    """What is known of a subcommand before its module is imported."""

    name: str
    module: str
    summary: str


GROUPS = {
    "Run jobs": [
        CommandEntry("submit", "submit", "Queue a command, or an array of jobs"),
        CommandEntry("sbatch", "sbatch", "Queue a Slurm batch script"),
        CommandEntry("wait", "results", "Wait for jobs to end, and exit with their exit code"),
        CommandEntry("logs", "results", "Print or follow a job's output"),
        CommandEntry("fetch", "results", "Download the files that a job wrote"),
        CommandEntry("book", "bookings", "Book GPUs for a period, or list or cancel bookings"),
    ],
    "Work inside jobs": [
        CommandEntry("shell", "sessions", "Queue an interactive shell, and connect to it"),
        CommandEntry("jupyter", "sessions", "Queue JupyterLab, and print a local URL for it"),
        CommandEntry(
            "attach", "interactive", "Reconnect to the terminal of a shell or a --tty job"
        ),
        CommandEntry("exec", "interactive", "Run a command or a shell inside a running job"),
        CommandEntry("forward", "interactive", "Forward a port of a job's host to this machine"),
        CommandEntry("ssh", "interactive", "Connect to a job with ssh, scp, rsync or VS Code"),
        CommandEntry("stack", "interactive", "Print the Python stacks of a running job"),
    ],
    "Inspect": [
        CommandEntry("list", "inspect_jobs", "List jobs"),
        CommandEntry("status", "inspect_jobs", "Show the details of a job or an array"),
        CommandEntry("why", "inspect_jobs", "Explain why a job is waiting, by host and GPU"),
        CommandEntry("metrics", "metrics", "Show a job's loss and other metrics, or rank a sweep"),
        CommandEntry("workers", "inspect_fleet", "List the hosts and their GPUs"),
        CommandEntry("events", "inspect_fleet", "List the events of jobs and workers"),
        CommandEntry("usage", "inspect_fleet", "Total the GPU hours, wait times and failures"),
        CommandEntry(
            "report", "inspect_fleet", "Write a timeline and resource curves as one HTML page"
        ),
    ],
    "Change jobs": [
        CommandEntry("cancel", "change_jobs", "Stop running jobs, or remove queued ones"),
        CommandEntry("hold", "change_jobs", "Keep queued jobs from starting"),
        CommandEntry("release", "change_jobs", "Let held jobs start"),
        CommandEntry("edit", "change_jobs", "Change queued jobs, or extend or rename running ones"),
        CommandEntry("rerun", "change_jobs", "Submit jobs again, with new ids"),
        CommandEntry("preempt", "change_jobs", "Stop running jobs and put them back in the queue"),
        CommandEntry("requeue", "change_jobs", "Restart running jobs, with the same ids"),
        CommandEntry("signal", "change_jobs", "Send a signal to running jobs"),
        CommandEntry(
            "adopt", "change_jobs", "Track a process that was started outside the queue as a job"
        ),
    ],
    "Run the fleet": [
        CommandEntry("up", "daemons", "Start the local broker and agent in the background"),
        CommandEntry("down", "daemons", "Stop the local broker and agent"),
        CommandEntry("broker", "daemons", "Run a broker in the foreground"),
        CommandEntry("agent", "daemons", "Run this host's agent in the foreground"),
        CommandEntry(
            "fleet", "fleet_admin", "Add or upgrade hosts over ssh, and compare their versions"
        ),
        CommandEntry("service", "daemons", "Run the broker and agent as systemd user services"),
        CommandEntry(
            "drain", "fleet_admin", "Take a host or a GPU out of service, now or at a set time"
        ),
        CommandEntry("undrain", "fleet_admin", "Put a drained host or GPU back into service"),
        CommandEntry("forget", "fleet_admin", "Delete a worker that no longer responds"),
        CommandEntry("token", "fleet_admin", "Create, list and revoke tokens"),
        CommandEntry(
            "backup", "storage", "Copy the broker's data into a folder, while the broker runs"
        ),
        CommandEntry("restore", "storage", "Restore a backup into an empty database"),
        CommandEntry("move", "storage", "Move the broker's data from SQLite to PostgreSQL"),
    ],
    "Other commands": [
        CommandEntry("login", "tools", "Save a broker's URL and your token for later commands"),
        CommandEntry("notify", "notify", "Get a message when your jobs end"),
        CommandEntry(
            "doctor", "tools", "Check this machine's setup, and say how to fix each problem"
        ),
        CommandEntry("mcp", "tools", "Let an AI assistant use the queue (an MCP server)"),
        CommandEntry(
            "slurm-commands",
            "tools",
            "Install stand-ins for sbatch, squeue and other Slurm commands",
        ),
        CommandEntry("demo", "tools", "Open the cockpit on a temporary fleet with simulated GPUs"),
        CommandEntry("completion", "tools", "Print the tab-completion script for a shell"),
    ],
}
_ENTRIES = {entry.name: entry for entry in chain.from_iterable(GROUPS.values())}
SUMMARIES = {name: entry.summary for name, entry in _ENTRIES.items()}
# What other queues call these. They are only suggested, since an alias would have to last.
SYNONYMS = {
    **dict.fromkeys(("run", "add", "srun"), "submit"),
    **dict.fromkeys(("ls", "ps", "jobs", "queue", "squeue"), "list"),
    **dict.fromkeys(("kill", "stop", "rm", "scancel"), "cancel"),
    **dict.fromkeys(("hosts", "nodes", "gpus", "sinfo"), "workers"),
    **dict.fromkeys(("show", "info"), "status"),
    **dict.fromkeys(("tail", "follow"), "logs"),
    **dict.fromkeys(("retry", "restart"), "rerun"),
    **dict.fromkeys(("salloc", "interactive"), "shell"),
    **dict.fromkeys(("reserve", "bookings"), "book"),
    "audit": "events",
    "delete-worker": "forget",
}


def load(name: str, parser: Parser) -> Command:
    """Import the subcommand `name`, declare its help and arguments on `parser`, and return it."""
    module = import_module(f"{__name__}.{_ENTRIES[name].module}")
    command: Command = getattr(module, f"{name.title().replace('-', '')}Command")()
    parser.describe(inspect.cleandoc(command.__doc__ or ""), textwrap.dedent(command.examples))
    command.add_arguments(parser)
    parser.add_url()
    return command
