"""Captures what a job inherits from the shell that submits it: variables, limits and folder."""

import fnmatch
import os
import pwd
import re
import resource
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpudeck import limits
from gpudeck.config import ConfigFile
from gpudeck.connection import reveals_token
from gpudeck.errors import BadValue, GpudeckError
from gpudeck.home import Home
from gpudeck.text import is_utf8

_TERMINAL = (
    "TERM TERM_* TERMCAP TERMINFO* COLORTERM COLORFGBG COLUMNS LINES LS_COLORS GPG_TTY TMUX TMUX_*"
    " STY WINDOW WINDOWID ZELLIJ* KITTY_* ITERM_* WEZTERM_* ALACRITTY_* GHOSTTY_* KONSOLE_* VTE_*"
    " GNOME_TERMINAL_* WT_* VSCODE_* TEXTUAL*"
)
_SHELL = "_ PWD OLDPWD SHLVL PS[0-4] PROMPT_COMMAND MAKEFLAGS MAKELEVEL MFLAGS MAKE_TERM*"
_LOGIN = (
    "SSH_* SUDO_* DISPLAY WAYLAND_DISPLAY XAUTHORITY DBUS_SESSION_* XDG_RUNTIME_DIR XDG_SESSION_*"
    " XDG_SEAT XDG_VTNR KRB5CCNAME INVOCATION_ID JOURNAL_STREAM NOTIFY_SOCKET WSL_INTEROP"
)
# The job runs as the agent's user, whose own values of these are the true ones.
_ACCOUNT = "USER USERNAME LOGNAME MAIL SHELL"
_HOST = "HOST HOSTNAME HOSTTYPE MACHTYPE OSTYPE TMPDIR TMP TEMP"
_SCHEDULERS = (
    "GPUDECK_* SLURM_* SLURMD_* CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER NVIDIA_VISIBLE_DEVICES"
    " ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL"
)
_LEFT_BEHIND = " ".join((_TERMINAL, _SHELL, _LOGIN, _ACCOUNT, _HOST, _SCHEDULERS)).split()
_MOST_WARNINGS = 10
_SIGNS_OF_A_JOB = ("GPUDECK_JOB_ID", "SLURM_JOB_ID")
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


def inherited_fields(
    home: Home, token: str | None, written_env: Mapping[str, str], *, with_env: bool
) -> dict[str, Any]:
    """Return the variables, limits, niceness and umask for a job submitted by this process.

    `written_env` is what the user set for this job, and wins over the inherited variables.
    Without `with_env` only the umask is taken over: it decides who can read the user's files,
    whereas the limits of a login node may well be wrong for a job.
    """
    fields: dict[str, Any] = {"umask": current_umask()}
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


def capture_env(
    home: Home, token: str | None, environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Return the variables that a job should inherit.

    Those that describe this terminal, login or host are left out, as is any that holds the token.
    """
    return _within_limits(_inheritable(home, token, environ))


def env_warnings(home: Home, token: str | None, job_env: Mapping[str, str]) -> list[str]:
    """Name the variables that a job should inherit, but that could not be put into `job_env`."""
    warnings = []
    for name, value in _inheritable(home, token, os.environ).items():
        if name and name not in job_env:
            cause = "is too large" if is_utf8(name + value) else "is not UTF-8"
            shown = name[:100].encode(errors="replace").decode()
            warnings.append(
                f"The variable {shown} {cause}, so the job does not get it; "
                "unset it, or list it in never_send_env."
            )
    return warnings[:_MOST_WARNINGS]


def _inheritable(home: Home, token: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    patterns = [*_LEFT_BEHIND, *ConfigFile.read(home.config_file).values.get("never_send_env", [])]
    if any(name in environ for name in _SIGNS_OF_A_JOB):
        patterns.append("MASTER_PORT")
    # A HOME that the user moved on purpose travels; the account's own may not be the agent's.
    if environ.get("HOME") == _account_home():
        patterns.append("HOME")
    # Plain names stay out of the expression, which takes longer to compile than to use.
    names = set(filter(str.isidentifier, patterns))
    globs = re.compile("|".join(fnmatch.translate(each) for each in patterns if each not in names))
    return {
        name: value
        for name, value in environ.items()
        if not (name in names or globs.match(name) or reveals_token(value, token))
    }


def read_assignments(
    assignments: Iterable[str], environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Read `K=V`, or a bare `K` for the value that the variable has here."""
    env = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not name or not (equals or name in environ):
            raise BadValue(f"{name or '='!r} is not a variable that is set here; write NAME=value.")
        env[name] = value if equals else environ[name]
    return env


def current_folder() -> str:
    """Return the working folder as the shell names it, with its links kept.

    /home/ana is the same on every host, but the mount behind it may not be.
    """
    named = os.environ.get("PWD", "")
    with suppress(OSError):
        if os.path.isabs(named) and os.path.samefile(named, "."):
            return named
    try:
        return os.getcwd()
    except OSError:
        raise GpudeckError("The current folder no longer exists; change to another.") from None


def full_path(typed: str) -> str:
    """Make a typed path absolute. A leading `~` is left for the worker to expand."""
    if typed.startswith(("/", "~")):
        return typed
    return os.path.normpath(os.path.join(current_folder(), typed))


def _account_home() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None


def _within_limits(env: dict[str, str]) -> dict[str, str]:
    """Leave out values that are not text and, if the rest is too much, the largest."""
    sizes = {name: _size(f"{name}={value}") for name, value in env.items() if name}
    room = limits.ENV_BYTES - limits.ARGUMENT_BYTES  # the rest is for variables given by name
    kept = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room < 0 or sizes[name] > limits.ARGUMENT_BYTES:
            break
        kept[name] = env[name]
    return dict(sorted(kept.items()))


def _size(entry: str) -> int:
    return len(entry.encode()) + 1 if is_utf8(entry) else limits.ENV_BYTES


def current_umask() -> int:
    """Return this process's umask."""
    # The mask can only be read by setting it. A strict one is safe for other threads meanwhile.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _soft_limit(name: str) -> int:
    soft, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return -1 if soft == resource.RLIM_INFINITY or soft < 0 else soft
