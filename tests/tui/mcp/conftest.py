import asyncio
import json
from dataclasses import replace

import mcp
import pytest

from gpudeck_mcp.broker import McpBrokerClient
from gpudeck_mcp.main import build_server


class Assistant:
    """The SDK's client on our server. `requests` are those that the last call made."""

    def __init__(self, connection):
        self.connection = connection
        self.requests = []

    def __call__(self, tool, **arguments):
        result = self._call(tool, arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def fails(self, tool, **arguments):
        result = self._call(tool, arguments)
        assert result.is_error, result.structured_content
        return result.content[0].text

    def tools(self):
        return {tool.name: tool for tool in self._with(lambda client: client.list_tools()).tools}

    def with_token(self, token):
        return Assistant(replace(self.connection, token=token))

    def _call(self, tool, arguments):
        return self._with(lambda client: client.call_tool(tool, arguments))

    def _with(self, act):
        async def note(request):
            self.requests.append(request.url.path)

        async def run():
            self.requests = []
            async with McpBrokerClient(self.connection) as broker:
                broker._http.event_hooks["request"].append(note)
                async with mcp.Client(build_server(broker)) as client:
                    return await act(client)

        return asyncio.run(run())


@pytest.fixture
def ai(broker):
    return Assistant(broker.connection)
