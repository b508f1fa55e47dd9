"""Check a broker's URL and a token, and save both for every later command.

The token is read from GPUDECK_TOKEN, else from a prompt or a pipe; never from the command line,
where other users could see it.
"""

import getpass
import os
import sys
from argparse import Namespace
from pathlib import Path

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection, parse_urls
from gpudeck.errors import GpudeckError, Refused
from gpudeck.home import Home
from gpudeck.models.access import Caller
from gpudeck_cli.parser import Parser, UsageError
from gpudeck_cli.saving import save_settings
from gpudeck_cli.terminal import line, say, warn

EXAMPLES = """
gpudeck login http://head:8787
gpudeck login https://head:8787 --ca-file cert.pem < token.txt
gpudeck login --forget
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("broker", nargs="?", metavar="URL", help="a standby's follows a comma")
    parser.add_argument("--ca-file", type=Path, metavar="FILE", help="the certificate to trust")
    parser.add_argument("--forget", action="store_true", help="go back to the local broker")


def run(args: Namespace) -> None:
    home, url = Home.find(), args.broker or args.url
    if bool(url) == args.forget:
        raise UsageError("Give a URL, like `gpudeck login http://head:8787`, or --forget alone.")
    if args.forget:
        save_settings(home.config_file, dict.fromkeys(("url", "token", "ca_file")))
        line(f"{home.config_file} now names no broker and no token.")
    else:
        _log_in(home, ",".join(parse_urls(url)), args.ca_file)
    if (other := os.environ.get("GPUDECK_URL")) and (
        not url or parse_urls(other) != parse_urls(url)
    ):
        warn(f"GPUDECK_URL is set to {other} here, and beats the saved settings; unset it.")


def _log_in(home: Home, url: str, ca_file: Path | None) -> None:
    trusted = str(ca_file.expanduser().absolute()) if ca_file else None
    # The token is always given, so that one saved for another broker is not sent to this one.
    connection = Connection.find(url, _token(), trusted, home)
    caller = _caller(connection)
    settings = {"url": url, "token": connection.token, "ca_file": connection.ca_file}
    save_settings(home.config_file, settings)
    line(f"Logged in to {url} as {caller.name} ({caller.role}); saved in {home.config_file}.")
    if caller.role == "agent":
        warn("This is an agent's token: it runs `gpudeck agent`, and cannot submit or list jobs.")


def _token() -> str:
    if token := os.environ.get("GPUDECK_TOKEN", "").strip():
        say("Using the token in GPUDECK_TOKEN.", "dim")
    elif sys.stdin.isatty():
        try:
            token = getpass.getpass("Token: ")
        except EOFError:
            token = ""
    else:
        token = sys.stdin.buffer.readline(4096).decode("utf-8-sig", "replace")
    if not token.strip():
        raise GpudeckError("No token was given; an admin makes one with `gpudeck token create`.")
    return token


def _caller(connection: Connection) -> Caller:
    with client_of(connection) as client:
        try:
            return client.whoami()
        except Refused as refusal:
            if refusal.status != 401:
                raise
    raise GpudeckError(
        f"The broker at {client.url} does not know this token, so nothing was saved; an admin "
        "makes one with `gpudeck token create NAME`."
    )
