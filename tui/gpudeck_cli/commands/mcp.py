"""Serve the queue to an AI agent, over MCP on standard input and output.

The agent's own program starts this command. It acts with this terminal's token, so a viewer's
token lets it only look.
"""

from argparse import Namespace
from importlib.util import find_spec

from gpudeck.errors import GpudeckError, needs_extra
from gpudeck_cli.connect import find_broker
from gpudeck_cli.parser import Parser

EXAMPLES = """
gpudeck mcp
GPUDECK_URL=http://head:8787 GPUDECK_TOKEN=... gpudeck mcp
"""


def arguments(parser: Parser) -> None:
    return None


def run(args: Namespace) -> None:
    if find_spec("mcp") is None:
        raise GpudeckError(needs_extra("The MCP server", "mcp"))
    from gpudeck_mcp.main import run_server

    run_server(find_broker(args.url))
