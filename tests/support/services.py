"""What to do about a real service that a test needs and this machine lacks."""

import os

import pytest


def unavailable(reason):
    """Skips the test, or fails it where GPUDECK_REQUIRE_SERVICES=1, as in CI."""
    if os.environ.get("GPUDECK_REQUIRE_SERVICES") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
