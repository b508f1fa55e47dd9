"""Monitors a running job, and decides when the job is signalled. signals.py decides how.

A supervised job is signalled on these occasions only, each in a method of `JobMonitor`:

`_begin_stop`                a stop order, a time limit, an idle timeout, SIGTERM to the supervisor,
                             the kernel's kill of one of its processes at its memory limit
`_check_limits`              the warning before the time limit
`_apply_orders`              a user's order for a signal
`_stop_remaining_processes`  processes that outlive the job's first process

The agent itself signals only a job that has no supervisor: see executors/unsupervised.py.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from types import FrameType
from typing import NamedTuple

from gpudeck_agent.supervisor.container_processes import ContainerProcesses
from gpudeck_agent.supervisor.job_units import LATE_SCOPE_AFTER_S, count_oom_kills, move_to_scope
from gpudeck_agent.supervisor.journal import (
    CHECK_ORDERS_SIGNAL,
    TIME_LIMIT_ORDER,
    Journal,
    accepted_orders,
    is_stop_requested,
    list_orders,
    read_time_limit,
    requested_signals,
    wake_agent,
    withdraw_signal,
)
from gpudeck_agent.supervisor.output import OutputPump
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.signals import (
    GracefulStop,
    hang_up_on_idle_shells,
    kill_group_of_dead_child,
    signal_job,
)
from gpudeck_agent.supervisor.stacks import report_stacks
from gpudeck_agent.supervisor.system import (
    ProcessInfo,
    become_subreaper,
    list_processes,
    oom_kills,
    run_quietly,
    wake_on_signals,
    with_descendants,
)
from gpudeck_agent.supervisor.tunnels import JobTunnels

_TICK_S = 1.0
_FIRST_TICK_S = 0.02
# Helpers such as `tee` or Python's resource tracker leave by themselves just after the job.
_LINGER_S = 0.2
# A killed process that holds much RAM, or a GPU, takes many seconds to give it back.
_TICKS_TO_DIE = 30
_RSS_UNITS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20
_OOM_KILL = "The kernel killed a process of the job for lack of RAM; ask for more RAM, or use less."
_TERMINATED = "The job's supervisor was told to end (SIGTERM), as happens when a host shuts down."


class EndReason(NamedTuple):
    """Why a job ended: a value of `gpudeck.models.state.Ending`, and a sentence for its owner.

    Both are None for a plain exit.
    """

    reason: str | None = None
    detail: str | None = None


class JobMonitor:
    """The supervisor's event loop, from a job's start until its last process is gone.

    The one thread does its long waits in `_wait`. So output is copied and orders are taken even
    while a stop uses up its grace time. A job gets at most one stop, and that stop's deadline is
    never extended. After `run`, the public attributes describe the end.
    """

    def __init__(
        self,
        plan: Plan,
        listener: SignalListener,
        journal: Journal,
        pid: int,
        output: OutputPump,
        env: dict[str, str],
    ) -> None:
        self._plan = plan
        self._listener = listener
        self._pid = pid
        self._journal = journal
        self._output = output
        self._env = env
        self._started_at = time.monotonic()
        self._tick_at = self._started_at + _FIRST_TICK_S
        stop_file = plan.container_stop_file
        self._container = ContainerProcesses(stop_file, plan.owner) if stop_file else None
        # A session, which is a fork of this process, also asks for the job's processes.
        self._supervisor_pid = os.getpid()
        self._tunnels = JobTunnels(plan, env, pid, output.terminal)
        self._answered_signals: set[str] = set()
        self.time_limit = WallClockLimit(plan, self._started_at)
        self.ended_when_warned = False
        self._stop: GracefulStop | None = None
        self._step_at = 0.0
        self._killing = False
        self._kill_groups_at = inf
        self._has_children = True
        self._oom_kills: deque[int] = deque(maxlen=_TICKS_TO_DIE)
        self._own_oom_kills = 0
        self._late_scope = plan.late_scope
        self.wait_status: int | None = None
        self.peak_ram_gb: float | None = None
        self.stopped = False
        self.end_reason: EndReason | None = None
        self.notes = [plan.notice] if plan.notice else []

    def run(self) -> None:
        """Wait for the job's first process to exit, then for the rest; read the last output."""
        while self.wait_status is None:
            self._wait(self._advance_stop())
        self.ended_when_warned = self.time_limit.is_warned(time.monotonic())
        if self.wait_status and self._listener.terminated and not self.end_reason:
            self._record_termination()  # the job got the same SIGTERM, and went first
        if self._plan.waits_for_sessions and self._stop:
            while self._tunnels.sessions and time.monotonic() < self._stop.kill_at:
                self._wait(self._stop.kill_at)
        self._tunnels.end_sessions(self._wait)
        self._stop_remaining_processes()
        self._output.drain()
        self._check_memory()

    @property
    def kernel_killed(self) -> bool:
        """Whether the kernel has recently killed some process for lack of memory.

        The count is host-wide, so only a rise shortly before the job's end is believed.
        """
        return bool(self._oom_kills) and oom_kills() > self._oom_kills[0]

    def _wait(self, until: float) -> None:
        """Sleep until output or a signal arrives, or `until` comes, and handle what arrived."""
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick(now)
        until = min(until, self._tick_at, self._output.announce(now))
        terminal = self._output.terminal
        readers, writers = terminal.watched() if terminal else ([], [])
        if self._output.pipe is not None:
            readers.append(self._output.pipe)
        readable, signals = self._listener.wait(readers, max(0, until - now), writers)
        if self._output.pipe in readable:
            self._output.copy()
        if terminal:
            terminal.serve(readable)
        if signals:
            self._reap()
        if CHECK_ORDERS_SIGNAL in signals:
            self._apply_orders()

    def _tick(self, now: float) -> None:
        """Do the periodic work, which also finds orders whose wakeup signal never came."""
        self._tick_at = now + _TICK_S
        self._output.tick()
        self._apply_orders()
        self._reap()
        if self.wait_status is None:
            self._oom_kills.append(oom_kills())
            self._check_memory()
            if self._late_scope and now >= self._started_at + LATE_SCOPE_AFTER_S:
                name, self._late_scope = self._late_scope, None
                move_to_scope(name, self._pids_with_sessions, is_system=bool(self._plan.owner))

    def _check_memory(self) -> None:
        """End the job as out of memory if the kernel has killed any process in its cgroup.

        A job that has lost a rank or a data loader would hang, or exit as if all were well. Only a
        person's session goes on, since they can see what happened.
        """
        kills = count_oom_kills(self._plan)
        if kills <= self._own_oom_kills:
            return
        self._own_oom_kills = kills
        if self._plan.tty or self._plan.interactive:
            self._output.add_notice(f"\n[gpudeck: {_OOM_KILL}]\n".encode())
        elif not (self.end_reason or self.stopped):
            self.end_reason = EndReason("out_of_memory", _OOM_KILL)

    def _pids_with_sessions(self) -> list[int]:
        """Return the pids of the job's processes, including any that tunnels have started."""
        sessions = with_descendants(list_processes(), self._tunnels.sessions)
        return [each.pid for each in (*self._descendants(), *sessions)]

    def _apply_orders(self) -> None:
        """Act on the orders in the attempt's folder: a stop, a new time limit, tunnels, signals.

        Each signal request is carried out once, however often the agent writes it.
        """
        folder = self._plan.folder
        orders = list_orders(folder)
        if self.wait_status is None:
            self.stopped = self.stopped or is_stop_requested(folder, shared=self._plan.shared)
            self._apply_time_limit()
            self._tunnels.answer(orders, self._job_processes)
        for request_id, name in requested_signals(folder, orders):
            if request_id not in self._answered_signals:
                self._answered_signals.add(request_id)
                error = signal_job(self._job_processes(), name)
                self._report(signal_results={request_id: error})
            withdraw_signal(folder, request_id)

    def _apply_time_limit(self) -> None:
        """Adopt a newly ordered time limit, unless a stop has already begun."""
        current = self.time_limit.max_wall_s
        ordered = read_time_limit(self._plan.folder, current)
        if ordered != current and not self._stop:
            self.time_limit.change(ordered, time.monotonic())
            self._report(max_wall_s=ordered)

    def _report(self, **facts: object) -> None:
        """Add facts to the status file, and wake the agent to read them."""
        self._journal.add(**facts)
        wake_agent(self._plan.doorbell, os.path.basename(self._plan.folder))

    def _reap(self) -> None:
        """Collect the children that have exited, and keep the status of the job's first process."""
        if time.monotonic() >= self._kill_groups_at:
            kill_group_of_dead_child()
        try:
            while True:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    return
                self._tunnels.sessions.discard(pid)
                if pid == self._pid:
                    self.wait_status = wait_status
                    self.peak_ram_gb = usage.ru_maxrss / _RSS_UNITS_PER_GIB
        except ChildProcessError:
            self._has_children = False

    def _advance_stop(self) -> float:
        """Begin a stop that is due, or continue one under way. Return when to call again."""
        if self._stop is None:
            due = self._check_limits()
            if not (self.end_reason or self.stopped):
                return due
            self._stop = self._begin_stop()
        if time.monotonic() >= self._stop.kill_at and not self._killing:
            self._killing = True
            run_quietly(self._plan.kill_cmd, self._env, self._plan.owner)
        if time.monotonic() >= self._step_at:
            self._stop.step()
            if self._plan.tty:
                hang_up_on_idle_shells(self._job_processes())
            self._step_at = time.monotonic() + self._stop.pause_s()
        return self._step_at

    def _begin_stop(self) -> GracefulStop:
        """Send the job its SIGTERM, which starts the grace time.

        A container's processes are signalled directly where this host allows that. Otherwise
        `term_cmd` asks the container's first process to do so.
        """
        stop = GracefulStop(self._descendants, self._plan.grace_s)
        if self._container and self._container.take_over_stop():
            stop.terminate(self._container.processes)
        elif not run_quietly(self._plan.term_cmd, self._env, self._plan.owner):
            stop.terminate()
        if self.end_reason:
            # It is too late for a new time limit.
            accepted = accepted_orders(in_slurm=self._plan.shared)
            self._report(accepts=[order for order in accepted if order != TIME_LIMIT_ORDER])
        return stop

    def _check_limits(self) -> float:
        """Set `end_reason` if a limit is reached, or send a due warning. Return the next deadline.

        Output and orders are read once more before a limit is enforced, so that a last line or a
        last-minute extension still counts.
        """
        plan = self._plan
        time_limit = self.time_limit
        now = time.monotonic()
        if now >= self._idle_at():
            self._output.tick()
            self._output.copy()
        if now >= min(time_limit.ends_at, time_limit.warn_at):
            self._apply_time_limit()
        if self.end_reason:  # set by `_check_memory`
            return now
        if self._listener.terminated:
            self._record_termination()
        elif now >= time_limit.ends_at:
            self.end_reason = time_limit.reached()
        elif now >= self._idle_at() and plan.reports_idle:
            self._output.record_idle()
            return now
        elif now >= self._idle_at():
            detail = f"The job printed nothing for {plan.idle_timeout_s:,.10g} s."
            self.end_reason = EndReason("idle_timeout", detail)
            self._log_stacks()
        elif now >= time_limit.warn_at and not self.stopped:
            time_limit.note_warning()
            error = self._send_warning()
            if error:
                self.notes.append(f"The warning signal was not sent. {error}")
        return min(time_limit.ends_at, time_limit.warn_at, self._idle_at())

    def _send_warning(self) -> str | None:
        """Send the signal that warns of the time limit. Return why not, if that failed."""
        processes, name = self._job_processes(), self._plan.warn_signal or ""
        if self._plan.warns == "script":
            return signal_job([each for each in processes if each.pid == self._pid], name)
        return signal_job(processes, name, steps_only=self._plan.warns == "steps")

    def _log_stacks(self) -> None:
        """Put the stacks of a job that has hung into its log, or say there why there are none."""
        pids = [each.pid for each in self._job_processes()]
        report = report_stacks(pids, self._env, self._plan.owner)
        if report:
            self._output.add_notice(report.encode(errors="replace"))

    def _record_termination(self) -> None:
        """Record SIGTERM to the supervisor as the cause of the end, unless a stop was ordered."""
        self.stopped = self.stopped or is_stop_requested(
            self._plan.folder, shared=self._plan.shared
        )
        self.end_reason = None if self.stopped else EndReason("supervisor_killed", _TERMINATED)

    def _idle_at(self) -> float:
        """Return when the idle timeout runs out if the job stays silent."""
        if self._output.is_idle:
            return inf
        return self._output.last_output_at + (self._plan.idle_timeout_s or inf)

    def _stop_remaining_processes(self) -> None:
        """Stop whatever outlives the job's first process, so that nothing keeps its GPUs.

        A stop that is under way continues with its deadline. Otherwise the leftovers get a moment
        to exit by themselves, and then a stop of their own.
        """
        run_quietly(self._plan.cleanup_cmd, self._env, self._plan.owner)
        linger_until = time.monotonic() + (0 if self._stop else _LINGER_S)
        while self._has_children and time.monotonic() < linger_until:
            self._wait(linger_until)
        if self._listener.is_subreaper and not self._has_children:
            return
        stop = self._stop or GracefulStop(self._descendants, self._plan.grace_s)
        left = len(self._descendants())
        if self._container or not self._stop:
            stop.terminate()
        if left and not (self._stop or self._plan.cleanup_cmd):
            what = "1 process, which was" if left == 1 else f"{left} processes, which were"
            self.notes.append(f"The job left behind {what} stopped.")
        self._wait_until_all_exit(stop)
        if stop.unreachable:
            pids = ", ".join(map(str, sorted(stop.unreachable)))
            self.notes.append(f"Processes of another user could not be stopped: {pids}.")

    def _wait_until_all_exit(self, stop: GracefulStop) -> None:
        """Carry a stop through, until only other users' processes are left."""
        if self._listener.is_subreaper:
            self._kill_groups_at = stop.kill_at
        # A process can hide from a list, but not from `wait`.
        while not stop.step() or (self._has_children and not stop.unreachable):
            until = time.monotonic() + stop.pause_s()
            had_children = self._has_children
            while time.monotonic() < until and self._has_children == had_children:
                self._wait(until)

    def _job_processes(self) -> list[ProcessInfo]:
        """Return the job's own processes, without a container runtime's."""
        return self._container.processes() if self._container else self._descendants()

    def _descendants(self) -> list[ProcessInfo]:
        """Return every living process that this supervisor answers for, but for its sessions.

        A subreaper inherits all orphans, so its children lead to every process. Without that, as on
        macOS, only the job's session can be found.
        """
        table = list_processes()
        children = (each.pid for each in table if each.parent == self._supervisor_pid)
        sessions = {*self._tunnels.sessions, os.getpid()}
        roots = [pid for pid in children if pid not in sessions]
        if not self._listener.is_subreaper:
            roots = [each.pid for each in table if each.session == self._pid]
        return with_descendants(table, roots)


class WallClockLimit:
    """A running job's changeable time limit, and the warning signal ahead of the limit.

    All times are on the monotonic clock.
    """

    def __init__(self, plan: Plan, started_at: float) -> None:
        self._plan = plan
        self._started_at = started_at
        self.max_wall_s = plan.max_wall_s
        self.warn_at = self._warning_time()
        # The limit that the job was last warned of, and when that runs out.
        self._warned_of_s = 0.0
        self._warned_until = -inf

    @property
    def ends_at(self) -> float:
        return self._started_at + (self.max_wall_s or inf)

    def change(self, max_wall_s: float | None, now: float) -> None:
        """Set a new limit. A job that was warned is warned again if the new time lies ahead."""
        was_warned = self.warn_at == inf and now < self._warned_until
        self.max_wall_s = max_wall_s
        if not was_warned or self._warning_time() > now:
            self.warn_at = self._warning_time()

    def note_warning(self) -> None:
        """Record that the warning for the current limit has been sent."""
        self.warn_at = inf
        self._warned_of_s = self.max_wall_s or 0
        self._warned_until = self.ends_at

    def is_warned(self, now: float) -> bool:
        """Return whether an exit at this time may be the job's answer to a warning."""
        return now <= self._warned_until or (bool(self._warned_of_s) and now >= self.ends_at)

    def reached(self) -> EndReason:
        """Return the reason for the end of a job that was stopped at the limit."""
        return EndReason(
            "wall_timeout", f"The job reached its time limit of {self.max_wall_s:,.10g} s."
        )

    def ended_on_warning(self) -> EndReason:
        """Return the reason for the end of a job that exited after the warning."""
        return EndReason(
            "wall_timeout",
            f"The job ended after SIG{self._plan.warn_signal} warned it of its time limit of "
            f"{self._warned_of_s:,.10g} s.",
        )

    def _warning_time(self) -> float:
        if not (self._plan.warn_signal and self.max_wall_s):
            return inf
        before_s = self._plan.warn_before_s
        # A signal at the very start would kill the job before it has a handler.
        return self.ends_at - (before_s if before_s < self.max_wall_s else self.max_wall_s / 2)


class SignalListener:
    """Lets a supervisor wait for its own signals and some file descriptors together.

    Creating the listener turns the process into a supervisor, so a process has just one. The
    process leaves the agent's session, becomes a subreaper, and survives SIGHUP and SIGINT.
    """

    def __init__(self) -> None:
        with suppress(OSError):
            os.setsid()
        self.is_subreaper = become_subreaper()
        self.terminated = False
        caught = (signal.SIGCHLD, CHECK_ORDERS_SIGNAL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        self._wakeup_fd = wake_on_signals(caught, self._on_signal)

    def wait(
        self, readers: Sequence[int], timeout_s: float | None, writers: Sequence[int] = ()
    ) -> tuple[list[int], bytes]:
        """Wait for a descriptor or a signal. Return the readable ones, and the signals' numbers."""
        ready = select.select([self._wakeup_fd, *readers], writers, [], timeout_s)[0]
        signals = os.read(self._wakeup_fd, 4096) if self._wakeup_fd in ready else b""
        return [fd for fd in ready if fd != self._wakeup_fd], signals

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.terminated |= number == signal.SIGTERM


def reset_signals() -> None:
    """Undo what `nohup` or `&` made the agent ignore or block, so that no job inherits that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
