"""Names the reason for an end. The words are the values of `gpudeck.models.state.Ending`."""

import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress

Verdict = tuple[str | None, str | None]

_TAIL_BYTES = 64 * 1024
_CUDA_OOM = re.compile(
    rb"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    rb"|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cuda\.memory\.OutOfMemoryError"
    rb"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|cudaMalloc failed: out of mem"
)
_SIGNALS = {each.value: each.name for each in signal.Signals}


def exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def judge(wait_status: int, outputs: Iterable[str], *, kernel_killed: bool) -> Verdict:
    """Of a job that ended by itself. `kernel_killed`: some process just went for lack of memory."""
    if wait_status == 0:
        return None, None
    # A shell or a container passes its child's SIGKILL on as 137.
    if kernel_killed and exit_code(wait_status) == 128 + signal.SIGKILL:
        return "out_of_memory", "The kernel killed it for lack of RAM; ask for more, or use less."
    if any(_CUDA_OOM.search(_tail(path)) for path in outputs):
        return "cuda_out_of_memory", "It ran out of GPU memory; ask for more, or use less."
    if os.WIFSIGNALED(wait_status):
        number = os.WTERMSIG(wait_status)
        return "signal", f"It was killed by signal {number} ({_SIGNALS.get(number, 'real-time')})."
    return None, None


def _tail(path: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
                return file.read(_TAIL_BYTES)
    return b""
