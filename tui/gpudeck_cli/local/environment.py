"""Which of a shell's variables go to a broker or an agent that is started from that shell.

`gpudeck up`, `gpudeck service install` and `gpudeck fleet add` all choose by these lists. Every
job's environment lies over the agent's, so only what describes the user and the host is kept.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from gpudeck_cli.local.processes import Daemon

# These belong to one login, and systemd gives a service its own.
_LOGIN = "HOME USER LOGNAME SHELL XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS"
# These hold no secret, and some must be set before Python starts.
_PUBLIC = "PATH LANG LC_* TZ XDG_*_HOME LD_LIBRARY_PATH SSL_CERT_* PYTHONPATH PYTHONUSERBASE"
# These may hold a password or a key.
_PRIVATE = {
    "broker": "PG* *_proxy *_PROXY",
    "agent": (
        "NVIDIA_* DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY "
        "CONTAINER_HOST SLURM_CONF SLURM_CONF_SERVER "
        "GPUDECK_LOCK_DIR GPUDECK_RUNTIMES GPUDECK_SIMULATE_OUTSIDE"
    ),
}
# On any other command these are meant for one job, so only an installation keeps them.
_CARD_CHOICE = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES"


def for_background(environ: Mapping[str, str], role: Daemon) -> dict[str, str]:
    """Return the whole environment of a daemon that is started without systemd."""
    return _matching(environ, f"{_LOGIN} {_PUBLIC} {_PRIVATE[role]}")


def for_unit(environ: Mapping[str, str], *earlier: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that go in a service's unit, which anyone can read.

    If `environ` chooses no GPUs, the first of the `earlier` environments that does is followed.
    Otherwise a reinstall would hand out GPUs that were being kept from the queue.
    """
    choices = (_matching(each, _CARD_CHOICE) for each in (environ, *earlier))
    return _matching(environ, f"{_PUBLIC} GPUDECK_HOME") | next(filter(None, choices), {})


def for_private_file(environ: Mapping[str, str], role: Daemon) -> dict[str, str]:
    """Return the variables of a service that only its own account may read."""
    return _matching(environ, _PRIVATE[role])


def _matching(environ: Mapping[str, str], patterns: str) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns.split())
    }
