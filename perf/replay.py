"""Replays a job trace through the broker's own core, on a virtual clock."""

import argparse
import sys
from pathlib import Path

from replays import predict
from replays.trace import TraceError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    files = argparse.ArgumentParser(add_help=False)
    files.add_argument("trace", type=Path, metavar="TRACE.csv")
    files.add_argument("out", type=Path, metavar="OUT.csv")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("predict", parents=[files], help="write each job's p10_s, p50_s and p90_s")
    schedule = commands.add_parser("schedule", parents=[files], help="write each job's start_s")
    size = schedule.add_mutually_exclusive_group(required=True)
    size.add_argument("--gpus", type=positive, metavar="N", help="the cluster's cards")
    size.add_argument("--cpus", type=positive, metavar="N", help="the cluster's CPUs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        if arguments.command == "predict":
            predict.run(arguments.trace, arguments.out)
        else:
            from replays import schedule

            schedule.run(arguments.trace, arguments.out, arguments.gpus, arguments.cpus)
    except TraceError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"Cannot write {arguments.out}: {error.strerror}.")


if __name__ == "__main__":
    main()
