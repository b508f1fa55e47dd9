"""How each runtime is checked and told what to do."""

import os
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence

import psutil

from gpudeck.models.agent import Assignment, Claim
from gpudeck.units import GIB
from gpudeck_agent.executors.containers import inside
from gpudeck_agent.readings.simulated import SIMULATED
from gpudeck_agent.readings.visibility import is_slice
from gpudeck_agent.supervisor.plan import Plan

_PATIENCE_S = 60
_LEAST_MEMORY = 16 * 2**20
# The supervisor sets these after the plan is made.
_PORTS = ("MASTER_PORT", "PET_MASTER_PORT")


class Runtime(ABC):
    def __init__(self, name: str, program: str, extra_args: list[str]) -> None:
        self.name = name
        self.limits_memory = False
        self._program = program
        self._extra_args = extra_args

    @abstractmethod
    def check(self) -> None:
        """Raises Failed unless it works for this user."""

    @abstractmethod
    def trial(self, image: str, arguments: list[str]) -> list[str]:
        """The command that gets the image if need be, and runs its /bin/sh."""

    @abstractmethod
    def wrap(self, assignment: Assignment, image: str, plan: Plan) -> Plan: ...

    def pid(self, assignment: Assignment) -> int | None:
        """Of the container's first process, where that is no child of the runtime's."""
        return None

    def _memory(self, claim: Claim) -> list[str]:
        size = max(_LEAST_MEMORY, round(claim.ram_gb * GIB))
        limits = [f"--memory={size}", f"--memory-swap={size}"]
        return limits if claim.ram_gb and self.limits_memory else []


class Docker(Runtime):
    # In a rootless container, root is the agent's user.
    _user = "0:0"
    _limits_pids = False

    def check(self) -> None:
        info = _answer([self._program, "info", "--format={{.MemoryLimit}} {{.SecurityOptions}}"])
        self.limits_memory = info.startswith("true")
        if "rootless" not in info:
            self._user = f"{os.getuid()}:{os.getgid()}"

    def trial(self, image: str, arguments: list[str]) -> list[str]:
        return self._run(["--rm"], image, arguments)

    def wrap(self, assignment: Assignment, image: str, plan: Plan) -> Plan:
        name, cards = _container_name(assignment), _real_cards(assignment.claim)
        env = inside.portable(plan.env)
        if cards and not any(map(is_slice, cards)):
            # It sees only its own cards, so they are numbered from 0.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(cards))))
        # The runtime may keep state in its own TMPDIR, so it must not have the job's.
        tmp_dir = env.pop("TMPDIR", plan.tmp_dir)
        options = [
            f"--name={name}",
            f"--env=TMPDIR={tmp_dir}",
            f"--workdir={plan.cwd}",
            *inside.mounts(plan),
            *(f"--env={variable}" for variable in sorted({*env, *_PORTS})),
            *([] if self._user == "0:0" else [f"--env=HOME={plan.tmp_dir}"]),
            *(self._cards(cards) if cards else ["--env=NVIDIA_VISIBLE_DEVICES=void"]),
            *(["--interactive"] if plan.stdin else []),
            *self._memory(assignment.claim),
        ]
        return inside.runtime_plan(plan)._replace(
            cmd=self._run(options, image, inside.command(plan)),
            env=env,
            kill_cmd=[self._program, "kill", name],
            cleanup_cmd=[self._program, "rm", "--force", "--volumes", name],
        )

    def pid(self, assignment: Assignment) -> int | None:
        query = ["container", "inspect", "--format={{.State.Pid}}", _container_name(assignment)]
        try:
            return int(_answer([self._program, *query], patience_s=3)) or None
        except (Failed, ValueError):
            return None

    def _cards(self, cards: Sequence[str]) -> list[str]:
        return [f'--gpus="device={",".join(cards)}"']

    def _run(self, options: list[str], image: str, arguments: list[str]) -> list[str]:
        """Like a job outside, it has the host's network and ample /dev/shm, unless configured."""
        chosen = {argument.partition("=")[0] for argument in self._extra_args}
        defaults = {"--network": "host", "--user": self._user, "--log-driver": "none"}
        if "--ipc" not in chosen:
            defaults["--shm-size"] = str(psutil.virtual_memory().total // 2)
        if self._limits_pids:
            defaults["--pids-limit"] = "-1"
        return [
            *(self._program, "run", "--stop-timeout=0", "--security-opt=label=disable"),
            *(f"{flag}={value}" for flag, value in defaults.items() if flag not in chosen),
            *options,
            *self._extra_args,
            *("--entrypoint=/bin/sh", "--", image.removeprefix("docker://"), *arguments),
        ]


class Podman(Docker):
    def check(self) -> None:
        fields = ("Security.Rootless", "CgroupManager", "CgroupsVersion", "CgroupControllers")
        template = " ".join(f"{{{{.Host.{field}}}}}" for field in fields)
        info = _answer([self._program, "info", f"--format={template}"])
        # A user has cgroups only where systemd hands them out.
        has_cgroups = info.startswith(("false", "true systemd v2"))
        self.limits_memory = has_cgroups and "memory" in info
        # Its default of 2,048 counts threads, and a job on several cards may have more.
        self._limits_pids = has_cgroups and "pids" in info

    def _cards(self, cards: Sequence[str]) -> list[str]:
        return [f"--device=nvidia.com/gpu={card}" for card in cards]


class Apptainer(Runtime):
    def check(self) -> None:
        """Starts a container made of the host's own programs."""
        folders = ",".join(filter(os.path.exists, ("/bin", "/usr", "/lib", "/lib64")))
        with tempfile.TemporaryDirectory() as empty:
            _answer(self._exec([f"--bind={folders}"], empty, ["-c", ":"]))
            try:
                _answer(self._exec([f"--bind={folders}", "--memory=1G"], empty, ["-c", ":"]))
            except Failed:
                return
        self.limits_memory = True

    def trial(self, image: str, arguments: list[str]) -> list[str]:
        return self._exec([], image, arguments)

    def wrap(self, assignment: Assignment, image: str, plan: Plan) -> Plan:
        options = [
            f"--pwd={plan.cwd}",
            *inside.mounts(plan),
            *(["--nv"] if _real_cards(assignment.claim) else []),
            *self._memory(assignment.claim),
        ]
        env = {f"APPTAINERENV_{name}": value for name, value in inside.portable(plan.env).items()}
        exports = (f'export APPTAINERENV_{n}="${{APPTAINERENV_{n}:-${n}}}"' for n in _PORTS)
        run = self._exec(options, image, inside.command(plan))
        return inside.runtime_plan(plan)._replace(
            cmd=["/bin/sh", "-c", f'{"; ".join(exports)}; exec "$@"', "gpudeck", *run], env=env
        )

    def _exec(self, options: list[str], image: str, arguments: list[str]) -> list[str]:
        source = image if is_file(image) or "://" in image else f"docker://{image}"
        return [
            *(self._program, "--silent", "exec", "--cleanenv", "--no-eval", "--pid", "--no-init"),
            *options,
            *self._extra_args,
            *("--", source, "/bin/sh", *arguments),
        ]


RUNTIMES: dict[str, type[Runtime]] = {"podman": Podman, "docker": Docker, "apptainer": Apptainer}


class Failed(Exception):
    """Its text is the runtime's last word."""


def is_file(image: str) -> bool:
    return "://" not in image and (image.startswith(("/", ".", "~")) or image.endswith(".sif"))


def last_line(output: bytes) -> str:
    """Docker ends its complaints with a pointer to its help."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    said = [line for line in lines if line and "--help'" not in line]
    return said[-1][-500:].rstrip(".") if said else "it gave no reason"


def _answer(command: list[str], patience_s: float = _PATIENCE_S) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=patience_s
        )
    except subprocess.TimeoutExpired:
        raise Failed("it does not answer") from None
    except OSError as error:
        raise Failed(error.strerror) from None
    if done.returncode:
        raise Failed(last_line(done.stderr))
    return done.stdout.decode(errors="replace")


def _container_name(assignment: Assignment) -> str:
    return f"gpudeck-{assignment.key}"


def _real_cards(claim: Claim) -> list[str]:
    return [card for card in claim.cards if not card.startswith(SIMULATED)]
