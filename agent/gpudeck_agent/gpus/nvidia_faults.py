"""Decides which of the conditions that NVML reports take a card out, and words the remedy.

nvml.py only reads. The Xids follow the "immediate action" of NVIDIA's Xid catalogue
(docs.nvidia.com/deploy/xid-errors): a card is taken out where that is to reset the card or the
host. Every other Xid leaves the card in use, among them 13, 31, 43 and 45, which a job's own bug
causes. So does 109, which NVIDIA's Kubernetes plugin puts down to the application too. A newer
driver that wants a reset after any of those says so in its recovery action.
"""

import os
from collections.abc import Iterable, Mapping

from gpudeck.models.worker import CardFault

_RESET = "Drain the host, run `nvidia-smi --gpu-reset -i {index}` or reboot, and undrain the host."
_REBOOT = "Reboot the host. If the fault returns, check the GPU's power and seating."
_REPLACE = "Run NVIDIA's field diagnostic; the GPU probably has to be replaced."
_ALLOW_COMPUTE = "Run `nvidia-smi -i {index} --compute-mode=DEFAULT` as root."

_FATAL_XIDS = {
    46: ("the GPU stopped processing", _RESET),
    48: ("a double-bit ECC error", _RESET),
    62: ("the GPU's microcontroller halted", _RESET),
    64: ("bad memory could not be remapped", _RESET),
    74: ("an NVLink error", _RESET),
    79: ("the GPU fell off the bus", _REBOOT),
    95: ("an uncontained memory error", _RESET),
    110: ("a security fault", _RESET),
    119: ("the GPU's firmware does not answer", _RESET),
    120: ("an error in the GPU's firmware", _RESET),
    136: ("NVLink training failed", _RESET),
    140: ("an unrecoverable ECC error", _RESET),
    143: ("the GPU failed to initialize", _RESET),
    155: ("an NVLink error", _RESET),
    156: ("a part of the GPU was retired", _RESET),
    158: ("a fatal timeout", _RESET),
}

# By the names that nvml.py gives them, the gravest first.
_CONDITIONS = {
    "remap_failed": ("row remapping has failed", _REPLACE),
    "needs_reboot": ("the driver asks for a reboot", _REBOOT),
    "uncorrectable_errors": ("uncorrectable ECC errors", _RESET),
    "remap_pending": ("a remapping of bad memory awaits a reset", _RESET),
    "needs_reset": ("the driver asks for a reset", _RESET),
    "compute_prohibited": ("its compute mode allows no process", _ALLOW_COMPUTE),
}


def xid_fault(xids: Iterable[int], index: int) -> CardFault | None:
    """Return the fault for the first fatal Xid, if any.

    An Xid comes once, so the fault has an id.
    """
    for xid in xids:
        if xid in _FATAL_XIDS:
            meaning, remedy = _FATAL_XIDS[xid]
            return CardFault(
                reason=f"Xid {xid}, {meaning}",
                remedy=remedy.format(index=index),
                id=os.urandom(8).hex(),
            )
    return None


def condition_fault(conditions: Mapping[str, bool], index: int) -> CardFault | None:
    """Return the fault for a card's gravest condition. The fault ends with the condition."""
    for name, (reason, remedy) in _CONDITIONS.items():
        if conditions.get(name):
            return CardFault(reason=reason, remedy=remedy.format(index=index))
    return None
