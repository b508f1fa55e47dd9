"""`gpudeck mcp` as an AI agent's program starts it, with the example of docs/api.md."""

import json
import os
import re
import sys
from pathlib import Path

import mcp

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()


async def test_a_script_is_sent_run_and_explained_over_stdio(fleet):
    fleet.start_agent("a", "--simulate-gpus", "24G")
    _, request = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))
    env = fleet.env | {"GPUDECK_HOME": os.environ["GPUDECK_HOME"]}
    command = {"command": sys.executable, "args": ["-m", "gpudeck_cli", "mcp"]}
    server = mcp.StdioServerParameters(**command, env=env)
    async with mcp.Client(server) as client:
        tools = {tool.name for tool in (await client.list_tools()).tools}
        answer = (await client.call_tool("submit", request)).structured_content
    assert tools == set(re.findall(r"^\| `(\w+)` \| (?:adds|read-only|destructive)", PAGE, re.M))
    assert (answer["exit_code"], answer["last_lines"]) == (3, "loss is nan")
