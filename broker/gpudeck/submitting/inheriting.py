"""What a new job takes over from the shell that submits it, as the fields of a request."""

import os
import resource
from collections.abc import Mapping
from typing import Any

from gpudeck.home import Home
from gpudeck.submitting.environment import capture_env

_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


def inherited_fields(
    home: Home, token: str | None, written_env: Mapping[str, str], *, with_env: bool
) -> dict[str, Any]:
    """Return the variables, limits, niceness and umask for a job submitted by this process.

    `written_env` is what the user set for this job, and wins over the inherited variables.
    Without `with_env` only the umask is taken over: it decides who can read the user's files,
    whereas the limits of a login node may well be wrong for a job.
    """
    fields: dict[str, Any] = {"umask": _umask()}
    if not with_env:
        return fields
    inherited = {k: v for k, v in capture_env(home, token).items() if k not in written_env}
    return fields | {
        "env": inherited | dict(written_env),
        # Only a value with a brace could be taken for a template.
        "literal_env": [name for name, value in inherited.items() if "{" in value],
        "rlimits": {name: _soft_limit(name) for name in _LIMITS},
        # A priority above the normal one is a privilege on this machine only.
        "nice": min(max(0, os.getpriority(os.PRIO_PROCESS, 0)), 19),
    }


def _umask() -> int:
    # The mask can only be read by setting it. A strict one is safe for other threads meanwhile.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _soft_limit(name: str) -> int:
    soft, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return -1 if soft == resource.RLIM_INFINITY or soft < 0 else soft
