"""Starts a process in a session of its own, with the settings of the submitter's shell.

It forks, since `os.posix_spawn` can set no limits, and in conda-forge's builds no session either.
`subprocess` would fork too, and add to the memory of every supervisor.
"""

import errno
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpudeck_agent.supervisor.plan import Plan

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def spawn(
    path: str, argv: Sequence[str], env: Mapping[str, str], streams: Mapping[int, int], plan: Plan
) -> int:
    """Return the new process's pid. `streams` gives the descriptors that become 0, 1 and 2.

    Raises OSError if the program cannot be run, and ValueError if `argv` or `env` is not valid.
    """
    # The pipe closes at a successful exec. Otherwise the child writes the cause to it.
    failures, child_end = os.pipe()
    with open(failures, "rb", buffering=0) as pipe:
        try:
            if (pid := os.fork()) == 0:
                try:
                    _prepare(streams, plan)
                    os.execve(path, list(argv), env)
                except OSError as error:
                    os.write(child_end, str(error.errno).encode())
                except MemoryError:  # under the job's own limit
                    os.write(child_end, str(errno.ENOMEM).encode())
                except Exception as error:
                    os.write(child_end, str(error).encode(errors="replace"))
                finally:
                    os._exit(127)
        finally:
            os.close(child_end)
        failure = pipe.readall().decode()
    if not failure:
        return pid
    os.waitpid(pid, 0)
    if failure.isdecimal():
        raise OSError(int(failure), os.strerror(int(failure)), path)
    raise ValueError(failure)


def _prepare(streams: Mapping[int, int], plan: Plan) -> None:
    os.setsid()
    for target, source in streams.items():
        os.dup2(source, target)
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    if plan.umask is not None:
        os.umask(plan.umask & 0o777)
    # Even an agent that runs as root gives no job a better priority than its own.
    if plan.nice is not None and plan.nice > os.getpriority(os.PRIO_PROCESS, 0):
        with suppress(OSError, OverflowError):
            os.setpriority(os.PRIO_PROCESS, 0, plan.nice)
    for name, soft in (plan.rlimits or {}).items():
        _set_soft_limit(name, soft)


def _set_soft_limit(name: str, soft: int) -> None:
    """Set a limit as nearly as this host allows. One that it lacks or refuses is left out."""
    with suppress(AttributeError, OSError, OverflowError, ValueError):
        which = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(which)[1]
        if soft < 0 or (hard != resource.RLIM_INFINITY and soft > hard):
            soft = hard
        resource.setrlimit(which, (soft, hard))
