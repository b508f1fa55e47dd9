"""The command line, the cockpit and the MCP server say the same of a job and of a card."""

import mcp
import pytest

from gpudeck import JobRequest
from gpudeck_mcp.broker import McpBrokerClient
from gpudeck_mcp.main import build_server
from tests.support.cli import Cli
from tests.support.cockpit import open_cockpit


async def ask_mcp(broker, tool, **arguments):
    async with (
        McpBrokerClient(broker.connection) as client,
        mcp.Client(build_server(client)) as tools,
    ):
        return (await tools.call_tool(tool, arguments)).structured_content


def ask_cli(broker, *words):
    return Cli(broker.env | {"GPUDECK_HOME": broker.home.config_dir}).ok(*words).out


@pytest.mark.parametrize(
    ("asks", "wording"),
    [
        ({"requires": {"gpu": True}}, "1×GPU"),
        ({"exclusive": True}, "1×GPU"),
        ({"gpus": 2, "vram_gb": 20}, "2×20G"),
        ({"vram_gb": 7}, "7G"),
    ],
)
async def test_they_agree_on_what_a_job_needs(broker, asks, wording):
    broker.agent("atlas", [24, 24])
    broker.client.submit(JobRequest(cmd=["train"], hold=True, **asks))
    assert wording in ask_cli(broker, "list").split()
    assert (await ask_mcp(broker, "status", job_id=1))["gpus"] == wording
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("train")
        assert wording in cockpit.pane("#queue").split()


@pytest.mark.parametrize(("drained", "wording"), [(False, "free"), (True, "drained")])
async def test_they_agree_on_whether_a_card_is_free(broker, drained, wording):
    broker.agent("atlas", [24])
    if drained:
        broker.client.drain("atlas")
    [cli_row] = [
        row for row in ask_cli(broker, "workers", "--cards").splitlines() if "atlas:0" in row
    ]
    assert wording in cli_row.split()
    host = await ask_mcp(broker, "workers", host="atlas")
    assert (host["cards"][0]["availability"], host["free_cards"]) == (wording, int(not drained))
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("Test card")
        assert wording in cockpit.line_with("Test card").split()
