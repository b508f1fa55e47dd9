"""Watches a started job until the last of its processes is gone."""

import os
import sys
import time
from collections import deque
from math import inf

from gpudeck_agent.supervisor import control
from gpudeck_agent.supervisor.container import Container
from gpudeck_agent.supervisor.journal import Journal, stop_asked
from gpudeck_agent.supervisor.output import Output
from gpudeck_agent.supervisor.plan import Plan
from gpudeck_agent.supervisor.senses import POKE, Senses, ring
from gpudeck_agent.supervisor.stopping import Stopper, kill_group_of_dead_child, run_quietly
from gpudeck_agent.supervisor.system import Process, family, oom_kills, processes
from gpudeck_agent.supervisor.targets import signal_job
from gpudeck_agent.supervisor.time_limit import TimeLimit
from gpudeck_agent.supervisor.verdict import Verdict

_TICK_S = 1.0
_FIRST_TICK_S = 0.02
# Helpers such as `tee` or Python's resource tracker leave by themselves just after the job.
_LINGER_S = 0.2
# A killed process that holds much RAM, or a GPU, takes many seconds to give it back.
_TICKS_TO_DIE = 30
_RSS_UNITS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20
_TERMINATED = "Its supervisor was told to end (SIGTERM), as happens when a host shuts down."


class Watch:
    def __init__(
        self,
        plan: Plan,
        senses: Senses,
        journal: Journal,
        pid: int,
        output: Output,
        env: dict[str, str],
    ) -> None:
        self._plan, self._senses, self._pid = plan, senses, pid
        self._journal, self._output, self._env = journal, output, env
        self._started_at = time.monotonic()
        self._tick_at = self._started_at + _FIRST_TICK_S
        self._container = Container(plan.container_stop_file) if plan.container_stop_file else None
        self._answered_signals: set[str] = set()
        self.time_limit = TimeLimit(plan, self._started_at)
        self.ended_when_warned = False
        self._stopper: Stopper | None = None
        self._step_at = 0.0
        self._killing = False
        self._kill_groups_at = inf
        self._has_children = True
        self._oom_kills: deque[int] = deque(maxlen=_TICKS_TO_DIE)
        self.wait_status: int | None = None
        self.peak_ram_gb: float | None = None
        self.stopped = False
        self.limit: Verdict | None = None
        self.notes = [plan.notice] if plan.notice else []

    def run(self) -> None:
        while self.wait_status is None:
            self._wait(self._enforce())
        self.ended_when_warned = self.time_limit.is_warned(time.monotonic())
        if self.wait_status and self._senses.terminated and not self.limit:
            self._bow_out()  # the job got the same SIGTERM, and went first
        self._clear()
        self._output.drain()

    @property
    def kernel_killed(self) -> bool:
        """The count is host-wide, so only a rise shortly before the job's end is believed."""
        return bool(self._oom_kills) and oom_kills() > self._oom_kills[0]

    def _wait(self, until: float) -> None:
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick(now)
        until = min(until, self._tick_at, self._output.tell(now))
        readable, signals = self._senses.wait(self._output.pipe, max(0, until - now))
        if readable:
            self._output.copy()
        if signals:
            self._reap()
        if POKE in signals:
            self._take_orders()

    def _tick(self, now: float) -> None:
        self._tick_at = now + _TICK_S
        self._output.tick()
        self._take_orders()
        self._reap()
        if self.wait_status is None:
            self._oom_kills.append(oom_kills())

    def _take_orders(self) -> None:
        """Act on what the agent has put in the attempt's folder."""
        folder = self._plan.folder
        if self.wait_status is None:
            self.stopped = self.stopped or stop_asked(folder, shared=self._plan.shared)
            self._take_time_limit()
        for request_id, name in control.requested_signals(folder):
            if request_id not in self._answered_signals:
                self._answered_signals.add(request_id)
                error = signal_job(self._job_processes(), name)
                self._tell_agent(signal_results={request_id: error})
            control.withdraw_signal(folder, request_id)

    def _take_time_limit(self) -> None:
        current = self.time_limit.max_wall_s
        ordered = control.read_time_limit(self._plan.folder, current)
        if ordered != current and not self._stopper:
            self.time_limit.change(ordered, time.monotonic())
            self._tell_agent(max_wall_s=ordered)

    def _tell_agent(self, **facts: object) -> None:
        self._journal.add(**facts)
        ring(self._plan.doorbell, os.path.basename(self._plan.folder))

    def _reap(self) -> None:
        if time.monotonic() >= self._kill_groups_at:
            kill_group_of_dead_child()
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                if child[0] == self._pid:
                    self.wait_status = child[1]
                    self.peak_ram_gb = child[2].ru_maxrss / _RSS_UNITS_PER_GIB
        except ChildProcessError:
            self._has_children = False

    def _enforce(self) -> float:
        """Begins or carries on a stop. Returns when to call again."""
        if self._stopper is None:
            due = self._check_limits()
            if not (self.limit or self.stopped):
                return due
            self._stopper = self._begin_stop()
        if time.monotonic() >= self._stopper.kill_at and not self._killing:
            self._killing = True
            run_quietly(self._plan.kill_cmd, self._env)
        if time.monotonic() >= self._step_at:
            self._stopper.step()
            self._step_at = time.monotonic() + self._stopper.pause_s()
        return self._step_at

    def _begin_stop(self) -> Stopper:
        stopper = Stopper(self._tree, self._plan.grace_s)
        if self._container and self._container.take_over_stop():
            stopper.terminate(self._container.processes)
        elif not run_quietly(self._plan.term_cmd, self._env):
            stopper.terminate()
        if self.limit:
            self._tell_agent(accepts=[control.SIGNAL])  # it is too late for a new time limit
        return stopper

    def _check_limits(self) -> float:
        plan, time_limit, now = self._plan, self.time_limit, time.monotonic()
        if now >= self._idle_at():
            self._output.tick()
            self._output.copy()
        if now >= min(time_limit.ends_at, time_limit.warn_at):
            self._take_time_limit()
        if self._senses.terminated:
            self._bow_out()
        elif now >= time_limit.ends_at:
            self.limit = time_limit.reached()
        elif now >= self._idle_at():
            self.limit = "idle_timeout", f"It printed nothing for {plan.idle_timeout_s:,.10g} s."
        elif now >= time_limit.warn_at and not self.stopped:
            time_limit.note_warning()
            if error := signal_job(self._job_processes(), plan.warn_signal or ""):
                self.notes.append(f"The warning signal was not sent. {error}")
        return min(time_limit.ends_at, time_limit.warn_at, self._idle_at())

    def _bow_out(self) -> None:
        self.stopped = self.stopped or stop_asked(self._plan.folder, shared=self._plan.shared)
        self.limit = None if self.stopped else ("supervisor_killed", _TERMINATED)

    def _idle_at(self) -> float:
        return self._output.heard_at + (self._plan.idle_timeout_s or inf)

    def _clear(self) -> None:
        run_quietly(self._plan.cleanup_cmd, self._env)
        linger_until = time.monotonic() + (0 if self._stopper else _LINGER_S)
        while self._has_children and time.monotonic() < linger_until:
            self._wait(linger_until)
        if self._senses.is_subreaper and not self._has_children:
            return
        stopper = self._stopper or Stopper(self._tree, self._plan.grace_s)
        left = len(self._tree())
        if self._container or not self._stopper:
            stopper.terminate()
        if left and not (self._stopper or self._plan.cleanup_cmd):
            what = "1 process, which was" if left == 1 else f"{left} processes, which were"
            self.notes.append(f"The job left behind {what} stopped.")
        self._see_out(stopper)
        if stopper.out_of_reach:
            pids = ", ".join(map(str, sorted(stopper.out_of_reach)))
            self.notes.append(f"Processes of another user could not be stopped: {pids}.")

    def _see_out(self, stopper: Stopper) -> None:
        if self._senses.is_subreaper:
            self._kill_groups_at = stopper.kill_at
        # A process can hide from a list, but not from `wait`.
        while not stopper.step() or (self._has_children and not stopper.out_of_reach):
            until, had_children = time.monotonic() + stopper.pause_s(), self._has_children
            while time.monotonic() < until and self._has_children == had_children:
                self._wait(until)

    def _job_processes(self) -> list[Process]:
        """Return the job's own processes, which leaves out those of a container runtime."""
        return self._container.processes() if self._container else self._tree()

    def _tree(self) -> list[Process]:
        table, me = processes(), os.getpid()
        roots = [each.pid for each in table if each.parent == me]
        if not self._senses.is_subreaper:
            roots = [each.pid for each in table if each.session == self._pid]
        return family(table, roots)
