"""`gpudeck notify`: lets a person choose where the notifications about their jobs go."""

from argparse import Namespace

from gpudeck.display import describe_notify_target
from gpudeck_cli.commands import Command
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.terminal import print_json, print_line, warn


class NotifyCommand(Command):
    """Get a message when one of your jobs or arrays ends. With no URL, show the current setting.

    URL is an Apprise URL. Its scheme and host must be ones that the broker's admin has allowed.
    """

    examples = """
    gpudeck notify ntfys://ntfy.lab/ana
    gpudeck notify ntfys://ntfy.lab/ana --only-failures
    gpudeck notify --off
    """

    def add_arguments(self, parser: Parser) -> None:
        add = parser.add_argument
        add("target", nargs="?", metavar="URL", help="the Apprise URL to send messages to")
        add(
            "--only-failures",
            action="store_true",
            help="send no message for jobs and arrays that completed",
        )
        add("--off", action="store_true", help="stop sending messages")
        parser.add_json()

    def run(self, args: Namespace) -> None:
        if args.off and args.target is not None:
            raise UsageError("Give a URL or --off, not both.")
        if args.only_failures and args.target is None:
            raise UsageError("--only-failures needs the URL too; give the URL again.")
        with connect(args.url, "broker") as client:
            if args.off or args.target is not None:
                target = client.set_notify_target(args.target, only_failures=args.only_failures)
            else:
                target = client.notify_target()
        if args.json:
            print_json(target)
            return
        print_line(describe_notify_target(target))
        if target.fault:
            warn(target.fault)
