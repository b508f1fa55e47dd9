"""Holds a job that runs as its owner to its own cards and its `ram_gb`, through a systemd scope."""

import errno
import glob
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Assignment, Claim
from gpudeck.models.worker import CardReading
from gpudeck.units import GIB
from gpudeck_agent.executors.base import StartFailed, describe_error
from gpudeck_agent.gpus import vendor_of
from gpudeck_agent.gpus.source import SIMULATED
from gpudeck_agent.supervisor import scopes
from gpudeck_agent.supervisor.job_units import JOBS_SLICE, slice_folder
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.privileges import NOBODY, OwnerProcess, WorkFailed
from gpudeck_agent.supervisor.system import own_cgroup, read_text

T = TypeVar("T")

_TRIAL_BYTES = 256 * 2**20
# What any job may need: fast networks for NCCL and MPI, and FUSE and TUN for rootless containers.
_OTHER_DEVICE_PATTERNS = ("/dev/infiniband/*", "/dev/fuse", "/dev/net/tun")
# The first job to use CUDA may create this device's file, so it is also allowed by its driver.
_LATE_DEVICE = "char-nvidia-uvm"


class Confinement:
    """Finds by trial what the system's systemd enforces here, and plans each job's scope.

    systemd accepts limits that the kernel cannot enforce, so each is seen to work first.
    """

    def __init__(self, *, confine_gpus: bool) -> None:
        """Raises GpudeckError if `confine_gpus` cannot be honoured."""
        self.confine_gpus = confine_gpus
        self.limits_memory = False
        with suppress(OSError, WorkFailed):
            limit = _in_trial_scope(scopes.memory_properties(_TRIAL_BYTES), _own_memory_limit)
            self.limits_memory = limit == str(_TRIAL_BYTES)
        if confine_gpus:
            _check_device_policy()

    def apply(self, plan: Plan, assignment: Assignment, cards: Sequence[CardReading]) -> Plan:
        """Return the plan with a scope, if the job needs one. Raises StartFailed."""
        properties = []
        if self.confine_gpus:
            properties += scopes.device_properties(allowed_devices(assignment.claim, cards))
        if self.limits_memory and assignment.claim.ram_gb and not assignment.image:
            properties += scopes.memory_properties(int(assignment.claim.ram_gb * GIB))
            plan = plan.replace(slice=slice_folder(assignment.key, is_system=True))
        if not properties:
            return plan
        properties.append(["Slice", "s", os.path.basename(plan.slice or JOBS_SLICE)])
        return plan.replace(scope=f"gpudeck-{assignment.key}.scope", scope_properties=properties)


def allowed_devices(claim: Claim, cards: Sequence[CardReading]) -> list[str]:
    """Return the devices that a confined job may open. Raises StartFailed."""
    files = {card.uuid: card.device_files for card in cards}
    shared = vendor_of(cards).shared_device_patterns
    devices = [*_existing(shared), *_existing(_OTHER_DEVICE_PATTERNS)]
    for uuid in claim.cards:
        if not (files.get(uuid) or uuid.startswith(SIMULATED)):
            raise StartFailed(
                f"The driver does not say which device file is {uuid}, which confine_gpus needs."
            )
        devices += files.get(uuid, ())
    return [*dict.fromkeys(devices), _LATE_DEVICE]


def _existing(patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in sorted(glob.glob(pattern))]


def _check_device_policy() -> None:
    """Raise an error unless a scope that allows no device cannot even open /dev/null."""
    try:
        if not _in_trial_scope([["DevicePolicy", "s", "strict"]], _can_open_a_device):
            return
        cause = "the kernel does not enforce it"
    except (OSError, WorkFailed) as error:
        cause = describe_error(error)
    raise GpudeckError(
        f"confine_gpus needs systemd's device policy, which does not work here ({cause}); run the "
        "agent on a host that booted with systemd and D-Bus, or take confine_gpus out of [agent]."
    )


def _in_trial_scope(properties: Sequence[scopes.Property], work: Callable[[], T]) -> T:
    name = f"gpudeck-trial-{os.urandom(4).hex()}.scope"
    enter = partial(scopes.enter_new_scope, name, properties)
    with OwnerProcess(NOBODY, lambda _: work(), as_root=enter) as child:
        result: T = child.result()
    return result


def _own_memory_limit() -> str:
    return read_text(f"{own_cgroup()}/memory.max").strip()


def _can_open_a_device() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EPERM
    return True
