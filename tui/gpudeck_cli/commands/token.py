"""Create, list and revoke tokens. It takes the admin's.

A user changes only their own jobs, a viewer only looks, and an agent serves only the worker that
its token is named after.
"""

from argparse import Namespace
from typing import get_args

from gpudeck.client.blocking import Client
from gpudeck.models.access import Role
from gpudeck_cli.connect import connect
from gpudeck_cli.parser import Parser, plain_name
from gpudeck_cli.show.table import Column, print_table
from gpudeck_cli.show.values import moment
from gpudeck_cli.terminal import line, print_json, say

EXAMPLES = """
gpudeck token create ana
gpudeck token create gpu1 --role agent
gpudeck token revoke ana
"""


def arguments(parser: Parser) -> None:
    verbs = parser.add_subparsers(metavar="create|list|revoke", required=True, prog=parser.prog)
    create = verbs.add_parser("create", help="make one, and print it this once")
    about = "a person's name, or an agent's worker"
    create.add_argument("name", type=plain_name, metavar="NAME", help=about)
    create.add_argument("--role", choices=get_args(Role), default="user", help="what it may do")
    create.add_argument("--replace", action="store_true", help="revoke the one of that name")
    listing = verbs.add_parser("list", help="list their names and roles")
    revoke = verbs.add_parser("revoke", help="make one stop working")
    revoke.add_argument("name", metavar="NAME")
    for verb, act in ((create, _create), (listing, _list), (revoke, _revoke)):
        verb.set_defaults(act=act)
        verb.add_url()
    create.add_json()
    listing.add_json()


def run(args: Namespace) -> None:
    with connect(args.url, "broker") as client:
        args.act(client, args)


def _create(client: Client, args: Namespace) -> None:
    token = client.create_token(args.name, args.role, replace=args.replace)
    if args.json:
        print_json(token)
    else:
        line(token.secret or "")
        say(f"It is shown only this once; {token.name} sets it as GPUDECK_TOKEN.", "dim")


def _list(client: Client, args: Namespace) -> None:
    tokens = client.tokens()
    if args.json:
        print_json(tokens)
    elif tokens:
        rows = ([token.name, token.role, moment(token.created_at)] for token in tokens)
        print_table([Column("NAME"), Column("ROLE"), Column("CREATED", drop=1)], rows)
    else:
        say("There is only the admin's token; `gpudeck token create NAME` makes another.")


def _revoke(client: Client, args: Namespace) -> None:
    client.revoke_token(args.name)
    line(f"Revoked the token {args.name}.")
