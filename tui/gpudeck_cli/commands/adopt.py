"""Count a process that was started outside the queue as a job, with its cards, until it ends.

Prints the job's id.
"""

from argparse import Namespace

from gpudeck.home import Home
from gpudeck_cli.connect import connect
from gpudeck_cli.local.agent import last_flags, worker_name
from gpudeck_cli.parser import Parser, whole_number
from gpudeck_cli.terminal import line, print_json

EXAMPLES = """
gpudeck adopt 31337
gpudeck adopt 31337 --host gpu1 --name notebook
"""


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("pid", type=whole_number(1, 2**31 - 1), metavar="PID", help="its id on that host")
    add("--host", help="the worker that it runs on (this one)")
    add("--name", help="shown in place of its command")
    add("--project", metavar="NAME", help="the project that it counts towards")
    parser.add_json()


def run(args: Namespace) -> None:
    home = Home.find()
    host = args.host or worker_name(home, last_flags(home))
    with connect(args.url, "worker") as client:
        job = client.adopt(host, args.pid, name=args.name, project=args.project)
    if args.json:
        print_json(job)
    else:
        line(str(job.id))
