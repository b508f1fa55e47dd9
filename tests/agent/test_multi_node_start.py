"""What a rank of a multi-node job finds missing before it reports that it is ready."""

import pytest

from gpudeck_agent.multi_node import _find_missing
from gpudeck_agent.supervisor.plan import Plan


@pytest.mark.parametrize(
    ("fields", "in_container", "reason"),
    [
        ({}, False, None),
        ({"cwd": "/no/such"}, False, "folder_missing"),
        ({"cwd": "/etc/passwd"}, False, "folder_missing"),
        ({"cwd": "/no/such", "make_dirs": ["/no/such"]}, False, None),
        ({"python_environment": "/no/such"}, False, "folder_missing"),
        ({"cmd": ["no-such-program"]}, False, "program_missing"),
        ({"cmd": ["no-such-program"]}, True, None),
    ],
)
def test_a_rank_makes_the_supervisors_checks(fields, in_container, reason):
    plan = Plan(folder="", env={}, log_cap_bytes=0, **{"cmd": ["sh"], "cwd": "/"} | fields)
    missing = _find_missing(plan, "/bin", in_container=in_container)
    assert (missing and missing[1]) == reason
