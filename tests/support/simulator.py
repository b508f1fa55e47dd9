"""A simulator for tests of the core: a virtual clock, an in-memory store and simulated agents."""

from collections import Counter
from dataclasses import fields, replace
from datetime import UTC, datetime
from itertools import count
from math import inf

from gpudeck.models.access import Caller
from gpudeck.models.agent import MISSED_START_DEADLINE, AttemptReport, End, Heartbeat, Report
from gpudeck.models.booking import BookingRequest
from gpudeck.models.request import JobRequest
from gpudeck.models.worker import AttemptUsage, CardReading, Drain, HostFacts, HostReading
from gpudeck_broker.core import (
    actions,
    bookings,
    dependencies,
    eta,
    lifecycle,
    preflight,
    reconcile,
    submission,
    timers,
    workers,
)
from gpudeck_broker.core.cluster import StoredState
from gpudeck_broker.core.dependencies import Parents
from gpudeck_broker.core.model import Job, JobArray, Worker
from gpudeck_broker.core.preflight.bookings import draft_booking
from gpudeck_broker.core.presets import Presets
from gpudeck_broker.core.recovery import recover
from gpudeck_broker.core.rules import Limits

_NOT_STORED = {
    "live",
    "derived",
    "offered",
    "usage",
    "usage_at",
    "activity",
    "peers",
    "ready_port",
    "is_idle",
    "is_about_to_end",
}


def parents_of(request):
    """Return the ids of the jobs and of the arrays that a request depends on, ranges expanded."""
    jobs, arrays = set(), set()
    for dependency in dependencies.dependencies_of(request):
        (arrays if dependency.ref.is_array else jobs).update(dependency.ids)
    return jobs, arrays


class CoreSimulator:
    """Drives a real `Cluster` as the service would. Its agents obey at once and run nothing."""

    def __init__(self, now=1_800_000_000.0):
        self._nonces = (f"{n:x}" for n in count(1))
        self.cluster = recover(StoredState(), [], now, self._nonces.__next__)
        self.presets = Presets()
        self.store = MemoryStore()
        self.heartbeats = {}
        self.agent_attempts = {}
        """By host and key, the attempts that each agent would report."""
        self.assignments = []
        self.launched = []
        """The keys of the ranks that were let through their start barrier."""
        self.silent = set()
        self.is_slow_to_stage = False
        """If set, a process starts only at `finish_staging`."""
        self.started_at = {}
        self.start_by = {}
        """By key, when each process really started, and the deadline that its agent has."""
        self.release_booking_after_s = None

    @property
    def now(self):
        return self.cluster.now

    def add_host(self, name="a", cards=(), **facts):
        """Add an online worker whose cards have the given sizes in GB."""
        cards_read = [
            CardReading(uuid=f"{name}-{i}", index=i, model="card", total_gb=size, used_gb=0)
            for i, size in enumerate(cards)
        ]
        facts = {"version": "1", "arch": "x86_64", "os": "linux", "cpus": 4, "ram_gb": 64} | facts
        self.heartbeats[name] = Heartbeat(
            **_sender(name),
            clock=0,
            facts=HostFacts(**facts),
            reading=HostReading(cards=cards_read),
        )
        self.agent_attempts.setdefault(name, {})
        self.heartbeat(name)
        self.settle()
        return self.cluster.workers[name]

    def heartbeat(self, host, *usage):
        """Send a host's heartbeat, with the given usage or an empty one for each attempt."""
        self.silent.discard(host)
        running = [
            AttemptUsage(key=key) for key, item in self.agent_attempts[host].items() if not item.end
        ]
        beat = self.heartbeats[host].model_copy(
            update={"usage": usage or running, "clock": self.now}
        )
        if workers.heartbeat_needs_commit(self.cluster.workers.get(host), beat):
            workers.register(self.cluster, beat)
        workers.record_readings(self.cluster, self.cluster.workers[host], beat)

    def fall_silent(self, host):
        self.silent.add(host)
        workers.mark_silent(self.cluster, self.cluster.workers[host], "stale")

    def draft(self, owner="ana", answers=None, edit_of=None, max_queued=10**6, **request):
        """Take a request through the preflight, with `answers` as the agents' probe results."""
        request = JobRequest(**{"cmd": ["train"]} | request)
        draft = preflight.create_draft(self.cluster, self.presets, request, owner)
        draft.answers, draft.edit_of = answers or {}, edit_of
        jobs, arrays = parents_of(draft.spec.request)
        draft.parents = Parents(
            {n: self.cluster.find(n) or self.store.state_of(n) for n in jobs},
            {n: self.cluster.arrays.get(n) for n in arrays},
        )
        for each in dependencies.dependencies_of(draft.spec.request):
            if each.condition == "member":
                draft.parents.members[each.ref.first] = {
                    job.array_index: dependencies.Member(n, self.cluster.find(n) or job.state)
                    for n, job in self.store.jobs.items()
                    if job.array_id == each.ref.first
                }
        preflight.check_draft(self.cluster, draft, max_queued)
        return draft

    def dry_run(self, **request):
        return preflight.dry_run_result(self.cluster, self.draft(**request), self.forecast())

    def queue(self, **request):
        """Submit a request and return its jobs, without a scheduling pass."""
        draft = self.draft(**request)
        assert draft.ok, draft.messages("error")
        return submission.submit(self.cluster, draft)

    def submit_all(self, **request):
        """Submit a request, let everything settle, and return all its jobs."""
        jobs = self.queue(**request)
        self.settle()
        return jobs

    def submit(self, **request):
        """Submit a request, let everything settle, and return its first job."""
        return self.submit_all(**request)[0]

    def edit(self, jobs, **changes):
        spec = jobs[0].spec
        given = spec.request.model_dump(include=spec.given)
        draft = self.draft(spec.owner, edit_of=jobs[0], **given | changes)
        if draft.ok:
            submission.edit_queued(self.cluster, jobs, draft, list(changes))
            self.settle()
        return draft

    def act(self, action, *jobs):
        actions.apply_action(self.cluster, action, jobs, Caller(name="ana", role="user"), None)
        self.settle()

    def draft_booking(self, owner="ana", starts_in_s=0, duration_s=3600, **request):
        """Judge an admin's request for a booking. A start of None asks for the earliest slot."""
        start = starts_in_s if starts_in_s is None else self._time_in(starts_in_s)
        request = BookingRequest(**{"gpus": 1} | request, start=start, duration_s=duration_s)
        caller = Caller(name=owner, role="admin")
        return draft_booking(self.cluster, request, caller, Limits(), self.presets)

    def book(self, *args, **request):
        draft = self.draft_booking(*args, **request)
        assert draft.ok, draft.problems
        booking = bookings.add(self.cluster, draft.booking)
        self.settle()
        return booking

    def plan_maintenance(self, host, starts_in_s, duration_s=None, gpu=None):
        request = Drain(at=self._time_in(starts_in_s), duration_s=duration_s, gpu=gpu)
        return bookings.plan_maintenance(
            self.cluster, host, request, Caller(name="root", role="admin")
        )

    def _time_in(self, seconds):
        return datetime.fromtimestamp(self.now + seconds, UTC)

    def end(self, job, exit_code=0, **end):
        """End the process of a job or of an attempt, and have its agent report that."""
        attempt = job.live if isinstance(job, Job) else job
        item = self.agent_attempts[attempt.task.host][attempt.key]
        item.end = End(exit_code=exit_code, **{"stopped": item.stopping} | end)
        self.settle()

    def run_once(self, seconds, end=None, **request):
        """Submit a job, and end it after `seconds`."""
        job = self.submit(**request)
        self.wait(seconds)
        self.end(job, **end or {})
        return job

    def wait(self, seconds):
        self.cluster.now += seconds
        self.settle()

    def settle(self):
        """Schedule and exchange reports until nothing more changes, and then commit."""
        timers.fire_due_timers(self.cluster)
        bookings.note_use(self.cluster)
        bookings.review(self.cluster, self.release_booking_after_s)
        lifecycle.schedule(self.cluster)
        while sum(self.report(host) for host in self.agent_attempts if host not in self.silent):
            lifecycle.schedule(self.cluster)
        self.store.commit(self.cluster)

    def report(self, host, *, hears=True):
        """Exchange one report for orders, and return whether either side learned anything.

        With `hears` false, the orders are lost on their way to the agent.
        """
        worker, held = self.cluster.workers[host], self.agent_attempts[host]
        for key, item in held.items():
            start_by = self.start_by.get(key, inf)
            item.start_within_s = max(start_by - self.now, 0) if start_by < inf else None
        report = Report(**_sender(host), serial=0, attempts=list(held.values()))
        found = self.store.attempts_at(reconcile.keys_to_look_up(self.cluster, worker, report))
        reconcile.restore_attempts(self.cluster, worker, found)
        changed = reconcile.report_needs_commit(worker, report)
        if changed:
            reconcile.apply_report(self.cluster, worker, report)
        orders = reconcile.build_orders(self.cluster, worker, reconcile.summarize(report), 1000)
        if hears:
            self._obey(worker, orders)
        return bool(changed or orders.start or orders.stop or orders.forget or orders.launch)

    def restart(self):
        """Rebuild the cluster from the store, as a restart does. Jobs are new objects then."""
        self.store.commit(self.cluster)
        self.cluster = recover(self.store.load(), [], self.now, self._nonces.__next__)
        for host in self.cluster.workers.keys() - self.silent:
            self.heartbeat(host)

    def forecast(self):
        forecast = self.cluster.scheduler.forecast(self.now, self.cluster.waiting.blocked)
        while not forecast.advance():
            pass
        return forecast

    def eta_fields(self, job):
        return eta.eta_fields(self.cluster, job, self.forecast())

    def wait_reason(self, job):
        return eta.wait_reason(self.cluster, job)

    def events(self, job=None):
        return [e.event for e in self.store.events if job is None or e.job_id == job.id]

    def finish_staging(self):
        """Start the processes that `is_slow_to_stage` has held up. No agent reports that yet."""
        self.is_slow_to_stage = False
        for held in self.agent_attempts.values():
            for item in held.values():
                if item.started_ago_s is None and not (item.end or item.ready_port):
                    self._start_process(item)

    def _start_process(self, item):
        item.ready_port = None
        if self.now >= self.start_by.get(item.key, inf):
            item.end = End(reason=MISSED_START_DEADLINE)
        else:
            item.started_ago_s, self.started_at[item.key] = 0, self.now

    def _obey(self, worker, orders):
        held = self.agent_attempts[worker.host]
        self.assignments += orders.start
        deadlines = {start.key: start.start_within_s for start in orders.start}
        if "start_deadline" in worker.facts.features:
            for key, within_s in (deadlines | orders.start_deadlines).items():
                self.start_by[key] = inf if within_s is None else self.now + within_s
        for start in orders.start:
            state = {"ready_port": 29500} if start.group else {}
            held[start.key] = AttemptReport(key=start.key, claim=start.claim, **state)
            if not (start.group or self.is_slow_to_stage):
                self._start_process(held[start.key])
        for key in orders.launch:
            self._start_process(held[key])
            self.launched.append(key)
        for stop in orders.stop:
            claim = worker.attempts[stop.key].task.claim
            never_started = AttemptReport(key=stop.key, claim=claim, end=End(stopped=True))
            held.setdefault(stop.key, never_started).stopping = True
        for key, item in held.items():
            is_preparing = item.started_ago_s is None and not item.end
            if is_preparing and (item.stopping or (item.ready_port and key in orders.ignore)):
                item.ready_port, item.end = None, End(stopped=True)
        for key in orders.forget:
            del held[key]


class MemoryStore:
    """Stands in for the database: it keeps copies of only what each `Changes` named."""

    def __init__(self):
        self.specs = {}
        self.jobs = {}
        self.attempts = {}
        self.workers = {}
        self.bookings = {}
        self.events = []

    def commit(self, cluster):
        changes = cluster.take_changes()
        self.specs |= {spec.id: _copy_stored(spec) for spec in changes.specs}
        self.jobs |= {n: _copy_stored(job) for n, job in (changes.new_jobs | changes.jobs).items()}
        self.attempts |= {
            key: _copy_stored(a) for key, a in (changes.new_attempts | changes.attempts).items()
        }
        for host, worker in changes.workers.items():
            self.workers[host] = _worker_row(worker) if worker else None
        self.bookings |= {n: replace(booking) for n, booking in changes.bookings.items()}
        self.events += changes.events

    def state_of(self, job_id):
        return self.jobs[job_id].state if job_id in self.jobs else None

    def attempts_at(self, keys):
        return {key: _copy_stored(self.attempts[key]) for key in keys if key in self.attempts}

    def load(self):
        specs = {n: _copy_stored(spec) for n, spec in self.specs.items()}
        jobs = {
            n: _copy_stored(job, spec=specs[job.spec.id]) for n, job in sorted(self.jobs.items())
        }
        attempts = [_copy_stored(a, job=jobs[a.job.id]) for a in self.attempts.values()]
        arrays = {j.id: JobArray(j.id, j.array_size) for j in jobs.values() if j.array_id == j.id}
        for job in jobs.values():
            if job.array_id:
                arrays[job.array_id].states[job.state] += 1
        return StoredState(
            next_job_id=len(jobs) + 1,
            next_spec_id=len(specs) + 1,
            next_event_id=len(self.events) + 1,
            next_booking_id=len(self.bookings) + 1,
            bookings=[replace(b, warned_at=None) for b in self.bookings.values() if b.is_live],
            jobs=[job for job in jobs.values() if not job.state.is_final],
            open_attempts=[a for a in attempts if a.finished_at is None],
            recent_attempts=sorted(filter(_ended_at, attempts), key=_ended_at),
            recent_jobs=[job for job in jobs.values() if job.state.is_final],
            arrays=list(arrays.values()),
            workers=[Worker(*row) for row in self.workers.values() if row],
            state_counts=Counter(job.state for job in jobs.values()),
        )


def stored_fields(item):
    """Return the fields of a spec, job, attempt or task that survive a restart."""
    return {f.name: getattr(item, f.name) for f in fields(item) if f.name not in _NOT_STORED}


def _copy_stored(item, **links):
    if hasattr(item, "task"):
        links = {"task": _copy_stored(item.task)} | links
    return type(item)(**stored_fields(item) | links)


def _worker_row(worker):
    return (
        worker.host,
        worker.agent_id,
        worker.facts,
        worker.reading,
        worker.last_heartbeat,
        worker.drain_reason,
        worker.drained_cards,
    )


def _ended_at(attempt):
    return attempt.finished_at


def _sender(host):
    return {"host": host, "agent_id": host, "instance": "1"}
