"""Run a broker in the foreground. A flag beats [broker] in config.toml.

Its admin token is GPUDECK_TOKEN or, if that is unset, one that it writes to a private file.
"""

from argparse import Namespace
from pathlib import Path

from gpudeck.home import Home
from gpudeck_cli.parser import Parser, whole_number

EXAMPLES = """
gpudeck broker
gpudeck broker --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem
gpudeck broker --db postgresql://gpudeck@db/gpudeck --data-dir /srv/gpudeck
"""


def arguments(parser: Parser) -> None:
    parser.add_argument("--host", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=whole_number(0, 65535), help="8787; 0 picks a free one")
    add_storage(parser)
    parser.add_argument("--tls-cert", type=Path, metavar="FILE", help="serve HTTPS with this")
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="the certificate's key")


def add_storage(parser: Parser) -> None:
    parser.add_argument("--db", metavar="URL", help="the database (SQLite in the data folder)")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="where logs and files go")


def run(args: Namespace) -> None:
    from gpudeck_broker.main import run_broker

    run_broker(
        Home.find(),
        host=args.host,
        port=args.port,
        db=args.db,
        data_dir=args.data_dir,
        tls_cert=args.tls_cert,
        tls_key=args.tls_key,
    )
