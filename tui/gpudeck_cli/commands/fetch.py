"""Bring back what a job wrote in its private folder, or its checkpoint folder, on the worker.

One PATH of one job is written to that path here; anything more goes into job-ID/.
"""

from argparse import Namespace
from pathlib import Path

from gpudeck.client.blocking import Client
from gpudeck.errors import Refused
from gpudeck.refs import parse_ref
from gpudeck.staging.unpack import unpack
from gpudeck_cli.connect import connect
from gpudeck_cli.naming import jobs_of, only_id
from gpudeck_cli.parser import Parser, reader
from gpudeck_cli.terminal import line, say, warn

EXAMPLES = """
gpudeck fetch 7
gpudeck fetch 7 out/model.pt
gpudeck fetch 7 --checkpoint
gpudeck fetch A42 metrics.json -o results
"""


def arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("job", type=reader(parse_ref), metavar="JOB", help="an id, a range or an array")
    add("path", nargs="?", metavar="PATH", help="only this file or folder")
    add("--checkpoint", action="store_true", help="from its checkpoint folder instead")
    add("-o", "--output", type=Path, metavar="DIR", help="put the files in this folder")


def run(args: Namespace) -> int:
    base = args.output or Path()
    with connect(args.url) as client:
        if (job_id := only_id([args.job])) is not None:
            folder = base if args.path or args.output else base / f"job-{job_id}"
            return _fetch(client, job_id, args, folder)
        ids = [job.id for job in jobs_of(client, args.job)]
        return max(_fetch(client, id_, args, base / f"job-{id_}") for id_ in ids)


def _fetch(client: Client, job_id: int, args: Namespace, folder: Path) -> int:
    try:
        unpacked = unpack(client.fetch(job_id, args.path, checkpoint=args.checkpoint), folder)
    except Refused as refusal:  # one member's lack must not keep the others' files back
        say(str(refusal))
        return 1
    for name in unpacked.written:
        line(str(folder / name))
    for name in unpacked.skipped:
        warn(f"{name} was left out, since it is no plain file or would lead out of {folder}.")
    if not unpacked.written:
        say(f"Job {job_id} wrote no file there.")
    return 0
