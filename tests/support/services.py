"""What the tests that start a real service, such as sshd or Postgres, have in common."""

import os
import socket

import pytest


def unavailable(reason):
    """Skips the test, or fails it where GPUDECK_REQUIRE_SERVICES=1, as in CI."""
    if os.environ.get("GPUDECK_REQUIRE_SERVICES") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
