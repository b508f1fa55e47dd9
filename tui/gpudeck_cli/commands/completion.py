"""Print the script that makes Tab complete commands, flags, hosts and job ids."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from gpudeck.errors import GpudeckError
from gpudeck_cli import commands
from gpudeck_cli.parser import Parser

if TYPE_CHECKING:
    from gpudeck.client.blocking import Client

EXAMPLES = """
gpudeck completion bash >> ~/.bashrc
gpudeck completion zsh >> ~/.zshrc
gpudeck completion fish > ~/.config/fish/completions/gpudeck.fish
"""

_SHELLS = ("bash", "zsh", "fish")
_Names = Callable[["Client"], Iterable[str]]


def _job_ids(client: "Client") -> list[str]:
    return [str(job.id) for job in client.jobs(limit=30).jobs]


_FROM_BROKER: dict[str, _Names] = {
    **dict.fromkeys(("job", "jobs", "depends_on"), _job_ids),
    **dict.fromkeys(("host", "hosts", "host_pin", "failed_on"), lambda c: c.choices().hosts),
    "project": lambda client: client.choices().projects,
    "profile": lambda client: client.choices().profiles,
    "requires.needs": lambda client: client.choices().tags,
}


def arguments(parser: Parser) -> None:
    parser.add_argument("shell", nargs="?", choices=_SHELLS, help="yours, unless given")


def run(args: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    shell = args.shell or os.path.basename(os.environ.get("SHELL", ""))
    print(shellcode(["gpudeck"], shell=shell if shell in _SHELLS else "bash"))


def complete() -> None:
    """Answers the shell's question and exits. Only the command on the line is loaded."""
    from argcomplete.finders import CompletionFinder

    parser = Parser("gpudeck")
    parser.add_url()
    verbs = parser.add_subparsers()
    typed = os.environ.get("COMP_LINE", "").split()
    for verb, summary in commands.SUMMARIES.items():
        subparser = verbs.add_parser(verb, help=summary)
        if verb in typed:
            commands.declare(verb, subparser)
            for action in subparser._actions:
                if names := _FROM_BROKER.get(action.dest):
                    vars(action)["completer"] = _asking(names)
    CompletionFinder()(parser, always_complete_options=False)


def _asking(names: _Names) -> Callable[..., list[str]]:
    def ask(**_: object) -> list[str]:
        from gpudeck.client.blocking import Client

        try:  # a Tab starts no broker, and does not wait long for one
            with Client(timeout_s=1) as client:
                return [name for name in names(client) if name.isprintable()]
        except GpudeckError:
            return []

    return ask
