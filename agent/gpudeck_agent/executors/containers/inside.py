"""What a job finds inside its container: a first process, variables and folders."""

import csv
import io
import re
from collections.abc import Mapping
from math import ceil

from gpudeck_agent.supervisor.container import SCRIPT_NAME
from gpudeck_agent.supervisor.plan import Plan

# A runtime signals only a container's first process, which is deaf to TERM unless it listens, and
# kills the rest when that one ends. This script is that process, so that the job's get the grace
# time, as outside. Arguments: the stop file, the grace in naps, the command.
# A supervisor that can signal the job's processes itself makes the stop file a folder. One that
# cannot makes it a plain file, and the script then sends TERM to them all.
_FIRST_PROCESS = """\
nap() { sleep 0.2 || sleep 1; }
if [ $$ != 1 ]; then
    (until [ -e "$1" ]; do nap || exit; done; kill -TERM $$) >/dev/null 3>&- &
    shift 2; settings; exec "$@" 2>&3 3>&-
fi
(until [ -e "$1" ]; do nap || exit; done; [ -d "$1" ] || kill -TERM -1) &
(shift 2; settings; exec "$@" 2>&3 3>&-)
set -- "$1" "$2" $?
nap; [ -e "$1" ] || kill -TERM -1
naps=$2
while [ $((naps -= 1)) -gt 0 ] && kill -0 -1; do nap; done
exit "$3"
"""
# The limits for which every /bin/sh has the same option of `ulimit`, with the bytes in its unit.
_ULIMIT_OPTIONS = {
    "AS": ("-v", 1024),
    "CORE": ("-c", 512),
    "CPU": ("-t", 1),
    "DATA": ("-d", 1024),
    "FSIZE": ("-f", 512),
    "MEMLOCK": ("-l", 1024),
    "NOFILE": ("-n", 1),
    "STACK": ("-s", 1024),
}
_NAP_S = 0.2

# These describe the submitter's machine. They would hide the image's own programs and libraries,
# or steer the runtime, which gets the job's variables in order to hand them on.
_OF_THE_HOST = re.compile(
    r"(MAN|INFO|LIBRARY_|PKG_CONFIG_|C)?PATH|HOME|SHELL|HOSTNAME|(OLD)?PWD|_|SHLVL|ENV|BASH_ENV"
    r"|(LD|DYLD|XDG|DBUS|SSH|_?CONDA|_CE|MAMBA|VIRTUAL|PYENV|NVIDIA|LC|LMOD)_\w*|LANG(UAGE)?"
    r"|PYTHON(HOME|USERBASE)|(CUDA|CUDNN|JAVA)_(HOME|PATH|ROOT|VERSION)|SSL_CERT_(FILE|DIR)"
    r"|(CURL|REQUESTS)_CA_BUNDLE|(DOCKER|PODMAN|CONTAINERS?|APPTAINER|SINGULARITY)(ENV)?_\w*"
    r"|STORAGE_(DRIVER|OPTS)|REGISTRY_AUTH_FILE"
)


def command(plan: Plan) -> list[str]:
    """The arguments of the image's /bin/sh."""
    naps = str(ceil(plan.grace_s / _NAP_S))
    script = f"exec 3>&2 2>/dev/null\nsettings() {{ {_shell_settings(plan)}; }}\n{_FIRST_PROCESS}"
    return ["-c", script, SCRIPT_NAME, _stop_file(plan), naps, *plan.cmd]


def _shell_settings(plan: Plan) -> str:
    """Return the commands that give the job its umask and limits, as far as the container may."""
    commands = [] if plan.umask is None else [f"umask {plan.umask & 0o777:03o}"]
    for name, soft in (plan.rlimits or {}).items():
        if name in _ULIMIT_OPTIONS:
            option, unit = _ULIMIT_OPTIONS[name]
            value = "unlimited" if soft < 0 else soft // unit
            commands.append(
                f"ulimit -S {option} {value} || ulimit -S {option} $(ulimit -H {option})"
            )
    return "; ".join(commands) or ":"


def runtime_plan(plan: Plan) -> Plan:
    """Return what the plans of all runtimes share. The job's limits are not for the runtime."""
    return plan._replace(
        rlimits=None, container_stop_file=_stop_file(plan), term_cmd=_term_command(plan)
    )


def _term_command(plan: Plan) -> list[str]:
    return ["/bin/sh", "-c", ': > "$0"', _stop_file(plan)]


def _stop_file(plan: Plan) -> str:
    return f"{plan.tmp_dir}/.gpudeck-stop"


def portable(env: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in env if name.isascii() and name.isidentifier())
    return {name: env[name] for name in names if not _OF_THE_HOST.fullmatch(name)}


def mounts(plan: Plan) -> list[str]:
    """Each folder has the same path inside. All three runtimes read this form, as CSV."""
    folders = {plan.cwd, *plan.make_dirs, plan.tmp_dir or "/"} - {"/"}
    rows = (["type=bind", f"source={folder}", f"target={folder}"] for folder in sorted(folders))
    return [f"--mount={_csv(row)}" for row in rows]


def _csv(row: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(row)
    return text.getvalue().removesuffix("\r\n")
