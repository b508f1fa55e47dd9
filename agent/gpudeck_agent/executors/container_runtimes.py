"""The command lines of Podman, Docker and Apptainer. containers.py chooses among them.

A job in a container has a supervisor like any other. Its plan is rewritten so that the command is
the runtime's, and the container's first process is `_INIT_SCRIPT`.
"""

from __future__ import annotations

import csv
import io
import os
import pwd
import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import ceil

import psutil

from gpudeck.models.agent import Assignment, Claim
from gpudeck.models.worker import CardReading
from gpudeck.units import GIB
from gpudeck_agent.gpus import vendor_of
from gpudeck_agent.gpus.source import SIMULATED
from gpudeck_agent.owners import AGENT_ITSELF, Owner
from gpudeck_agent.supervisor.container_processes import SCRIPT_NAME
from gpudeck_agent.supervisor.plan import Plan

_CHECK_TIMEOUT_S = 60
_MIN_MEMORY_BYTES = 16 * 2**20
# The supervisor sets these after the plan is made.
_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
# The default takes Ctrl+P from the job's programs, and Docker has no way to say "none".
_NO_DETACH_KEYS = "--detach-keys=ctrl-@,ctrl-^,ctrl-@,ctrl-^"


# A runtime signals only a container's first process, which ignores TERM without a handler, and
# kills the rest when that one ends. This script is that process, so that the job's get the grace
# time, as outside. Arguments: the stop file, the grace in polls, the command.
# A supervisor that can signal the job's processes itself makes the stop file a folder. One that
# cannot makes it a plain file, and the script then sends TERM to them all.
_INIT_SCRIPT = """\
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
_INIT_POLL_S = 0.2

# These describe the submitter's machine. They would hide the image's own programs and libraries,
# or steer the runtime, which gets the job's variables in order to hand them on.
_HOST_VARIABLES = re.compile(
    r"(MAN|INFO|LIBRARY_|PKG_CONFIG_|C)?PATH|HOME|SHELL|HOSTNAME|(OLD)?PWD|_|SHLVL|ENV|BASH_ENV"
    r"|(LD|DYLD|XDG|DBUS|SSH|_?CONDA|_CE|MAMBA|VIRTUAL|PYENV|NVIDIA|LC|LMOD)_\w*|LANG(UAGE)?"
    r"|PYTHON(HOME|USERBASE)|(CUDA|CUDNN|JAVA)_(HOME|PATH|ROOT|VERSION)|SSL_CERT_(FILE|DIR)"
    r"|(CURL|REQUESTS)_CA_BUNDLE|(DOCKER|PODMAN|CONTAINERS?|APPTAINER|SINGULARITY)(ENV)?_\w*"
    r"|STORAGE_(DRIVER|OPTS)|REGISTRY_AUTH_FILE"
)


class ContainerRuntime(ABC):
    """The checks and the command lines of one container runtime."""

    def __init__(
        self, name: str, program: str, extra_args: list[str], owner: Owner = AGENT_ITSELF
    ) -> None:
        self._owner = owner
        self.name = name
        self.limits_memory = False
        self._program = program
        self._extra_args = extra_args

    @abstractmethod
    def check(self) -> None:
        """Find out what the runtime can do for this user. Raises if the runtime does not work."""

    @abstractmethod
    def trial_command(self, image: str, options: list[str], arguments: list[str]) -> list[str]:
        """Return a command that gets the image if necessary, and runs the image's /bin/sh."""

    @abstractmethod
    def wrap(
        self, assignment: Assignment, image: str, plan: Plan, cards: Sequence[CardReading]
    ) -> Plan:
        """Return a plan that runs `plan.cmd` in the image."""

    def card_options(self, claim: Claim, cards: Sequence[CardReading]) -> list[str]:
        """Return the options that give a container the job's cards; none for simulated ones."""
        if not has_real_cards(claim):
            return []
        return vendor_of(cards).container_options(self.name, claim, cards)

    def pid(self, assignment: Assignment) -> int | None:
        """Return the pid of the container's first process, if that is no child of the runtime."""
        return None

    def _memory_options(self, claim: Claim) -> list[str]:
        size = max(_MIN_MEMORY_BYTES, round(claim.ram_gb * GIB))
        limits = [f"--memory={size}", f"--memory-swap={size}"]
        return limits if claim.ram_gb and self.limits_memory else []


class Docker(ContainerRuntime):
    """Docker, whether rootless or through its daemon."""

    # In a rootless container, root is the job's user.
    _user = "0:0"
    _login: str | None = None
    _groups: Sequence[int | str] = ()
    _limits_pids = False

    def check(self) -> None:
        """Ask the daemon whether it limits memory, and whether it is rootless."""
        info = _run_checked(
            self._owner, [self._program, "info", "--format={{.MemoryLimit}} {{.SecurityOptions}}"]
        )
        self.limits_memory = info.startswith("true")
        if "rootless" not in info:
            account = self._owner.account
            uid, gid = (account.uid, account.gid) if account else (os.getuid(), os.getgid())
            self._user = f"{uid}:{gid}"
            self._login = account.login if account else _own_login()
            self._groups = sorted(set(account.groups if account else os.getgroups()) - {gid})

    def trial_command(self, image: str, options: list[str], arguments: list[str]) -> list[str]:
        return self._run_command(["--rm", *options], image, arguments)

    def wrap(
        self, assignment: Assignment, image: str, plan: Plan, cards: Sequence[CardReading]
    ) -> Plan:
        """Return a plan for `run`. Variables go by name only: any user can read a command line."""
        name = _container_name(assignment)
        card_options = self.card_options(assignment.claim, cards)
        env = _portable_env(plan.env)
        if card_options:
            env |= vendor_of(cards).environment(assignment.claim, cards, confined=True)
        if self._login:
            # The image may not know the uid, and without these getpass.getuser() then raises.
            env |= {"USER": self._login, "LOGNAME": self._login}
        # The runtime may keep state in its own TMPDIR, so it must not have the job's.
        tmp_dir = env.pop("TMPDIR", plan.tmp_dir)
        options = [
            f"--name={name}",
            f"--env=TMPDIR={tmp_dir}",
            f"--workdir={plan.cwd}",
            *_mount_options(plan),
            *(f"--env={variable}" for variable in sorted({*env, *_PORT_VARIABLES})),
            *([] if self._user == "0:0" else [f"--env=HOME={plan.tmp_dir}"]),
            *(card_options or ["--env=NVIDIA_VISIBLE_DEVICES=void"]),
            *(["--interactive"] if plan.stdin or plan.tty else []),
            *(["--tty", _NO_DETACH_KEYS] if plan.tty and not plan.stdin else []),
            *self._memory_options(assignment.claim),
        ]
        return _runtime_plan(plan).replace(
            cmd=self._run_command(options, image, _init_arguments(plan)),
            env=env,
            kill_cmd=[self._program, "kill", name],
            cleanup_cmd=[self._program, "rm", "--force", "--volumes", name],
            exec_cmd=[self._program, "exec", "--interactive", _NO_DETACH_KEYS],
            exec_target=name,
        )

    def pid(self, assignment: Assignment) -> int | None:
        """Ask the runtime for the pid of the container's first process."""
        query = ["container", "inspect", "--format={{.State.Pid}}", _container_name(assignment)]
        try:
            return int(_run_checked(self._owner, [self._program, *query], timeout_s=3)) or None
        except (RuntimeCommandError, ValueError):
            return None

    def _run_command(self, options: list[str], image: str, arguments: list[str]) -> list[str]:
        """Return a `run` command with the host's network and ample /dev/shm, unless configured.

        A job outside a container has both.
        """
        chosen = {argument.partition("=")[0] for argument in self._extra_args}
        defaults = {"--network": "host", "--user": self._user, "--log-driver": "none"}
        if "--ipc" not in chosen:
            defaults["--shm-size"] = str(psutil.virtual_memory().total // 2)
        if self._limits_pids:
            defaults["--pids-limit"] = "-1"
        groups = () if chosen & {"--user", "--group-add"} else self._groups
        return [
            *(self._program, "run", "--stop-timeout=0", "--security-opt=label=disable"),
            *(f"{flag}={value}" for flag, value in defaults.items() if flag not in chosen),
            *(f"--group-add={group}" for group in groups),
            *options,
            *self._extra_args,
            *("--entrypoint=/bin/sh", "--", image.removeprefix("docker://"), *arguments),
        ]


class Podman(Docker):
    """Podman, which takes Docker's command line except for the GPUs."""

    def check(self) -> None:
        """Ask Podman which limits this user's cgroups allow."""
        fields = ("Security.Rootless", "CgroupManager", "CgroupsVersion", "CgroupControllers")
        template = " ".join(f"{{{{.Host.{field}}}}}" for field in fields)
        info = _run_checked(self._owner, [self._program, "info", f"--format={template}"])
        # A user has cgroups only where systemd hands them out.
        has_cgroups = info.startswith(("false", "true systemd v2"))
        self.limits_memory = has_cgroups and "memory" in info
        # Podman's default of 2,048 counts threads, and a job on several cards may have more.
        self._limits_pids = has_cgroups and "pids" in info
        # A rootless container cannot map the user's other groups, but with crun it can keep them.
        self._groups = ["keep-groups"] if info.startswith("true") else []


class Apptainer(ContainerRuntime):
    """Apptainer, the only runtime for image files. Its containers see all of the host's GPUs."""

    def check(self) -> None:
        """Start a container made of the host's own programs, with and without a memory limit."""
        folders = ",".join(filter(os.path.exists, ("/bin", "/usr", "/lib", "/lib64")))
        with tempfile.TemporaryDirectory() as empty:
            os.chmod(empty, 0o755)  # for the job's owner to read
            _run_checked(self._owner, self._exec_command([f"--bind={folders}"], empty, ["-c", ":"]))
            try:
                _run_checked(
                    self._owner,
                    self._exec_command([f"--bind={folders}", "--memory=1G"], empty, ["-c", ":"]),
                )
            except RuntimeCommandError:
                return
        self.limits_memory = True

    def trial_command(self, image: str, options: list[str], arguments: list[str]) -> list[str]:
        return self._exec_command(options, image, arguments)

    def wrap(
        self, assignment: Assignment, image: str, plan: Plan, cards: Sequence[CardReading]
    ) -> Plan:
        """Return a plan for `exec`, behind a shell that passes on the supervisor's ports."""
        options = [
            f"--pwd={plan.cwd}",
            *_mount_options(plan),
            *self.card_options(assignment.claim, cards),
            *self._memory_options(assignment.claim),
        ]
        env = {f"APPTAINERENV_{name}": value for name, value in _portable_env(plan.env).items()}
        exports = (
            f'export APPTAINERENV_{n}="${{APPTAINERENV_{n}:-${n}}}"' for n in _PORT_VARIABLES
        )
        run = self._exec_command(options, image, _init_arguments(plan))
        return _runtime_plan(plan).replace(
            cmd=["/bin/sh", "-c", f'{"; ".join(exports)}; exec "$@"', "gpudeck", *run],
            env=env,
            # Apptainer cannot enter a container, so a further command gets a second one.
            exec_cmd=[
                self._program,
                "--silent",
                "exec",
                "--cleanenv",
                "--no-eval",
                *options[1:],
                *self._extra_args,
            ],
            exec_target=_apptainer_source(image),
            exec_env_prefix="APPTAINERENV_",
        )

    def _exec_command(self, options: list[str], image: str, arguments: list[str]) -> list[str]:
        return [
            *(self._program, "--silent", "exec", "--cleanenv", "--no-eval", "--pid", "--no-init"),
            *options,
            *self._extra_args,
            *("--", _apptainer_source(image), "/bin/sh", *arguments),
        ]


RUNTIMES: dict[str, type[ContainerRuntime]] = {
    "podman": Podman,
    "docker": Docker,
    "apptainer": Apptainer,
}


class RuntimeCommandError(Exception):
    """A runtime's command failed. The text is the last line of its error output."""


def is_image_file(image: str) -> bool:
    return "://" not in image and (image.startswith(("/", ".", "~")) or image.endswith(".sif"))


def _apptainer_source(image: str) -> str:
    return image if is_image_file(image) or "://" in image else f"docker://{image}"


def last_error_line(output: bytes) -> str:
    """Return the last line of a runtime's errors, apart from Docker's pointer to its help."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    messages = [line for line in lines if line and "--help'" not in line]
    return messages[-1][-500:].rstrip(".") if messages else "it gave no reason"


def _run_checked(owner: Owner, command: list[str], timeout_s: float = _CHECK_TIMEOUT_S) -> str:
    """Return the output of a runtime's command, and raise if the command fails."""
    pipe = subprocess.PIPE
    try:
        with owner.popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as process:
            try:
                output, errors = process.communicate(timeout=timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
                raise RuntimeCommandError("it does not answer") from None
    except OSError as error:
        raise RuntimeCommandError(error.strerror) from None
    if process.returncode:
        raise RuntimeCommandError(last_error_line(errors))
    return output.decode(errors="replace")


def _container_name(assignment: Assignment) -> str:
    return f"gpudeck-{assignment.key}"


def has_real_cards(claim: Claim) -> bool:
    return any(not card.startswith(SIMULATED) for card in claim.cards)


def _own_login() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _init_arguments(plan: Plan) -> list[str]:
    """Return the arguments that make the image's /bin/sh run the init script and the job."""
    polls = str(ceil(plan.grace_s / _INIT_POLL_S))
    script = f"exec 3>&2 2>/dev/null\nsettings() {{ {_shell_settings(plan)}; }}\n{_INIT_SCRIPT}"
    return ["-c", script, SCRIPT_NAME, _stop_file(plan), polls, *plan.cmd]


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


def _runtime_plan(plan: Plan) -> Plan:
    """Return what the plans of all runtimes share. The job's limits are not for the runtime."""
    return plan.replace(
        rlimits=None, container_stop_file=_stop_file(plan), term_cmd=_term_command(plan)
    )


def _term_command(plan: Plan) -> list[str]:
    return ["/bin/sh", "-c", ': > "$0"', _stop_file(plan)]


def _stop_file(plan: Plan) -> str:
    return f"{plan.tmp_dir}/.gpudeck-stop"


def _portable_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return the job's variables that make sense inside a container."""
    names = (name for name in env if name.isascii() and name.isidentifier())
    return {name: env[name] for name in names if not _HOST_VARIABLES.fullmatch(name)}


def _mount_options(plan: Plan) -> list[str]:
    """Return options that mount the job's folders under their own paths.

    All three runtimes read this form, as CSV.
    """
    folders = {plan.cwd, *plan.make_dirs, plan.tmp_dir or "/"} - {"/"}
    rows = (["type=bind", f"source={folder}", f"target={folder}"] for folder in sorted(folders))
    return [f"--mount={_csv_row(row)}" for row in rows]


def _csv_row(row: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(row)
    return text.getvalue().removesuffix("\r\n")
