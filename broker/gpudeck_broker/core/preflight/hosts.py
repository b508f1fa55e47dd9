"""Checks which workers could ever run a request, and which have the request's files.

The broker knows each host's size, tags and kind. Only an agent knows whether a folder, a program
or a Python environment exists there, so each is sent a probe. A host that does not answer is given
the benefit of the doubt. Hosts that lack something go into `Spec.lacking`, and the job avoids them.
"""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from gpudeck.errors import closest_match
from gpudeck.models.agent import Claim, Probe
from gpudeck.models.base import Offer
from gpudeck.models.preflight import HostVerdict
from gpudeck.models.request import JobRequest
from gpudeck.submitting.shell import needs_shell, shell_command
from gpudeck.units import join_first
from gpudeck_broker.core.arrays import varies_by_member
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Worker
from gpudeck_broker.core.preflight.dry_run import hypothetical_job

# The field of the request to blame for each of the scheduler's reason codes.
_FIELD_OF_REASON = {
    "host": "host_pin",
    "tag": "requires.needs",
    "arch": "requires.arch",
    "os": "requires.os",
    "gpus": "gpus",
    "gpu_vendor": "gpu_vendor",
    "gpu_model": "gpu_model",
    "vram": "vram_gb",
    "cpus": "cpus",
    "ram": "ram_gb",
    "container": "image",
    "nodes": "nodes",
    "multi_node": "nodes",
}
_HOSTS_NAMED = 8
_REASONS_NAMED = 5

FORCE_OFFER = Offer(label="Queue the job anyway", changes={"force": True})
_OTHER_FOLDER_OFFERS = [
    Offer(label="Run in a private folder on the host", changes={"cwd": None}),
    Offer(label="Run in the host's home folder", changes={"cwd": "~"}),
]

_ACCOUNT = "account"
_DENIED_CWD = "denied folder"
_DENIAL_ADVICE = {
    _ACCOUNT: (
        "ask an admin to add your account there, or to name it with `gpudeck token create NAME "
        "--account LOGIN --replace`"
    ),
    _DENIED_CWD: (
        "send the files with a snapshot, use a folder that this account may enter, or ask an admin "
        "to run jobs as their owners (`--run-as-owner`)"
    ),
}


class _UnmetNeed(NamedTuple):
    """Something that a request asks for and no worker has."""

    field: str | None
    message: str
    offers: Sequence[Offer] = ()


class _ProbeFailure(NamedTuple):
    """Something that the agents of some hosts found wrong with a request."""

    field: str | None
    clause: str
    hosts: list[str]
    advice: str | None = None
    """The ways out, for a failure that waiting will not mend."""


# Size, tags and kind


def normalize_host_pin(cluster: Cluster, draft: JobDraft) -> None:
    """Give a pinned host its registered spelling, since host names ignore case."""
    request = draft.spec.request
    if request.host_pin != "any" and request.host_pin not in cluster.workers:
        for host in ("any", *cluster.workers):
            if host.casefold() == request.host_pin.casefold():
                draft.spec.request = request.model_copy(update={"host_pin": host})


def check_capacity(cluster: Cluster, draft: JobDraft) -> list[str]:
    """Return the hosts that could run a request when idle, and refuse the request if none could.

    With `force`, or before any worker has joined, it is accepted and waits for such a host.
    """
    request = draft.spec.request
    hosts = cluster.scheduler.eligible_hosts(draft.shape(), request.max_wall_s)
    if not cluster.workers:
        draft.warn(
            None, "No worker has joined yet; the job will wait until one does.", keep_on_job=True
        )
    elif not hosts:
        for need in _unmet_needs(cluster, draft):
            if request.force:
                draft.warn(need.field, need.message, keep_on_job=True)
            else:
                draft.refuse(need.field, need.message, [*need.offers, FORCE_OFFER])
    elif not any(cluster.workers[host].state == "online" for host in hosts):
        draft.warn(
            None, f"Only {list_hosts(hosts)} can run the job, and no agent there is responding."
        )
    return hosts


def _unmet_needs(cluster: Cluster, draft: JobDraft) -> list[_UnmetNeed]:
    """Explain, field by field, why no worker can run a request."""
    request = draft.spec.request
    needs = _unknown_host_and_tags(cluster, request)
    explained = {need.field for need in needs}
    job = hypothetical_job(cluster, draft)
    verdicts = cluster.scheduler.host_verdicts(job, cluster.now, cards=False)
    pinned = [verdict for verdict in verdicts if verdict.host == request.host_pin]
    for field, reasons in _reasons_by_field(pinned or verdicts).items():
        if field not in explained:
            needs.append(_UnmetNeed(field, f"No worker can run the job: {_summarize(reasons)}."))
    return needs or [_UnmetNeed(None, "No known worker can run the job.")]


def _unknown_host_and_tags(cluster: Cluster, request: JobRequest) -> list[_UnmetNeed]:
    """Return the names in a request that no worker has, each with the nearest known name."""
    needs = []
    pin = request.host_pin
    if pin != "any" and pin not in cluster.workers:
        match = closest_match(pin, cluster.workers)
        if match:
            hint = f"did you mean {match!r}?"
            offers = [Offer(label=f"Use {match}", changes={"host_pin": match})]
        else:
            hint = f"the workers are {list_hosts(list(cluster.workers))}"
            offers = []
        needs.append(_UnmetNeed("host_pin", f"No worker is named {pin!r} ({hint}).", offers))
    tags = {tag.casefold() for worker in cluster.workers.values() for tag in worker.facts.tags}
    for tag in request.requires.needs:
        if tag.casefold() not in tags:
            match = closest_match(tag, tags)
            hint = f" (did you mean {match!r}?)" if match else ""
            needs.append(_UnmetNeed("requires.needs", f"No worker has the tag {tag!r}{hint}."))
    return needs


def _reasons_by_field(verdicts: list[HostVerdict]) -> dict[str | None, list[str]]:
    by_field: dict[str | None, list[str]] = {}
    for verdict in verdicts:
        for reason in verdict.reasons:
            by_field.setdefault(_FIELD_OF_REASON.get(reason.code), []).append(reason.text)
    return by_field


def _summarize(reasons: list[str]) -> str:
    """Join the hosts' reasons. Each begins with the same need, which is said only once."""
    clauses = list(dict.fromkeys("; ".join(reasons).split("; ")))
    return join_first(clauses, _REASONS_NAMED, "; ")


def list_hosts(hosts: Sequence[str]) -> str:
    """Name some hosts in a message, and count the rest."""
    return join_first(sorted(hosts), _HOSTS_NAMED)


# What to ask the agents


def workers_to_probe(cluster: Cluster, draft: JobDraft) -> list[Worker]:
    """Return the online workers that could run a request.

    If no worker could, all the online ones are asked: the request's other faults are worth telling.
    """
    hosts = cluster.scheduler.eligible_hosts(draft.shape(), draft.spec.request.max_wall_s)
    workers = (cluster.workers[host] for host in hosts or cluster.workers)
    return [worker for worker in workers if worker.state == "online"]


def build_probe(draft: JobDraft, worker: Worker) -> Probe:
    """Return the probe that asks an agent about a request's folder, program and environment.

    A text that differs between an array's members is left out. The agent of a Slurm partition is
    also asked whether Slurm would accept the job.
    """
    request = draft.spec.request
    cwd = None if request.cwd and varies_by_member(request, request.cwd) else request.cwd
    probe = Probe(id="", cmd=_command_to_probe(request, cwd), cwd=cwd, path=request.env.get("PATH"))
    environment = _active_environment(request)
    if environment:
        probe.folders = [environment]
    if worker.facts.run_as_owner:
        probe.account = draft.spec.login
    if worker.facts.partition:
        shape = draft.shape()
        probe.claim = Claim(
            gpus=shape.gpus, vram_gb=shape.vram_gb, cpus=shape.cpus, ram_gb=shape.ram_gb
        )
        probe.max_wall_s = request.max_wall_s
    return probe


def _command_to_probe(request: JobRequest, cwd: str | None) -> list[str]:
    """Return the program to look for, or nothing for a program that only arrives with the job."""
    program = request.script[2:].split(None, 1)[0] if request.script else request.cmd[0]
    is_relative = "/" in program and not program.startswith("/")
    has_no_folder_yet = request.files or request.snapshot or not cwd
    if request.image or (is_relative and has_no_folder_yet) or varies_by_member(request, program):
        return []
    # The agent estimates a ctest run's length, for which it needs the arguments too.
    return request.cmd if posixpath.basename(program) == "ctest" else [program]


# The folder and the program


def check_files(cluster: Cluster, draft: JobDraft, candidates: list[str]) -> None:
    """Keep a job off the hosts that lack its folder or program, or refuse the job if all do.

    A job that will not start at once only gets a warning, since what it waits for may be the very
    thing that makes its files. `candidates` are the hosts that are otherwise able to run it.
    """
    run_times = (answer.expected_run_s for answer in draft.answers.values())
    draft.spec.expected_run_s = next(filter(None, run_times), None)
    failures = _probe_failures(draft)
    draft.missing = {}
    for failure in failures:
        for host in failure.hosts:
            draft.missing.setdefault(host, failure.clause)
    if not failures:
        return
    everywhere = set(candidates or draft.answers) <= set(draft.missing)
    starts_later = _starts_later(cluster, draft)
    for failure in failures:
        _report_failure(draft, failure, everywhere, starts_later or draft.spec.request.force)
    if not starts_later and not everywhere:
        draft.spec.lacking = frozenset(draft.missing)


def hosts_that_failed_probe(draft: JobDraft) -> frozenset[str]:
    """Return the hosts whose agents did not find all that a draft needs."""
    return frozenset(host for failure in _probe_failures(draft) for host in failure.hosts)


def some_host_lacks_files(draft: JobDraft) -> bool:
    """Whether any agent that has answered lacks a draft's folder, program or environment."""
    prefix = _active_environment(draft.spec.request)
    return bool(_probe_failures(draft) or (prefix and _hosts_without_environment(draft, prefix)))


def _probe_failures(draft: JobDraft) -> list[_ProbeFailure]:
    request, answers = draft.spec.request, draft.answers
    no_folder = _ProbeFailure("cwd", f"the folder {request.cwd} does not exist", [])
    no_program = _ProbeFailure("cmd", f"the program {request.cmd[0]!r} is not found", [])
    bad_program = _ProbeFailure("cmd", f"the program {request.cmd[0]!r} cannot run", [])
    hosts_by_refusal: dict[str, list[str]] = {}
    hosts_by_denial: dict[tuple[str, str], list[str]] = {}
    for host, answer in answers.items():
        if answer.account_flaw:
            hosts_by_denial.setdefault((_ACCOUNT, answer.account_flaw), []).append(host)
        if answer.folder_denied_to:
            # Nothing can be said of a program that may lie in that folder.
            clause = f"permission denied for {answer.folder_denied_to} at the folder {request.cwd}"
            hosts_by_denial.setdefault((_DENIED_CWD, clause), []).append(host)
            continue
        if answer.folder_found is False:
            no_folder.hosts.append(host)
        if answer.program_flaw:
            bad_program.hosts.append(host)
        elif answer.program_found is False:
            no_program.hosts.append(host)
        if answer.refusal:
            hosts_by_refusal.setdefault(answer.refusal, []).append(host)
    failures = [failure for failure in (no_folder, no_program, bad_program) if failure.hosts]
    for (kind, clause), hosts in hosts_by_denial.items():
        field = "cwd" if kind == _DENIED_CWD else None
        failures.append(_ProbeFailure(field, clause, hosts, _DENIAL_ADVICE[kind]))
    for refusal, hosts in hosts_by_refusal.items():
        failures.append(
            _ProbeFailure(None, f"Slurm refuses the job ({refusal.rstrip('.')})", hosts)
        )
    return failures


def _starts_later(cluster: Cluster, draft: JobDraft) -> bool:
    """Whether a draft's jobs would be held, or wait for a start time or a parent."""
    request = draft.spec.request
    stays_held = draft.edit_of and draft.edit_of.held and "hold" not in draft.spec.given
    parents = cluster.waiting.dependencies.unfinished(request, draft.indices[0])
    return bool(request.hold or stays_held or request.not_before or parents)


def _report_failure(
    draft: JobDraft, failure: _ProbeFailure, everywhere: bool, may_appear: bool
) -> None:
    """Add a probe's failure to the draft, as an error only if the job has nowhere left to run."""
    field = failure.field
    fact = f"{failure.clause[0].upper()}{failure.clause[1:]} on {list_hosts(failure.hosts)}"
    offers = _OTHER_FOLDER_OFFERS if field == "cwd" and everywhere else []
    if failure.advice and everywhere:
        report = draft.warn if draft.spec.request.force else draft.refuse
        report(field, f"{fact}; {failure.advice}.", offers)
    elif may_appear and not failure.advice:
        draft.warn(field, f"{fact} yet.", offers)
    elif not everywhere:
        draft.warn(field, f"{fact}, so the job will run elsewhere.")
    elif field == "cwd":
        draft.refuse(
            field,
            f"{fact}; choose another folder or a private one, or send the job's files.",
            offers,
        )
    elif field == "cmd":
        advice, offers = _advice_on_program(draft)
        draft.refuse(field, f"{fact}; {advice}.", offers)
    else:
        draft.refuse(field, f"{fact}.")


def _advice_on_program(draft: JobDraft) -> tuple[str, list[Offer]]:
    """Return how to fix a program that cannot run, in words that fit the CLI, form and API."""
    program, *arguments = draft.spec.request.cmd
    for answer in draft.answers.values():
        if answer.program_flaw:
            return answer.program_flaw, []
    if not arguments and (" " in program.strip() or needs_shell(program)):
        offer = Offer(label="Run through a shell", changes={"cmd": shell_command(program)})
        return "a whole command line needs a shell", [offer]
    if "=" in program:
        return "to set a variable, start the command with env", []
    if needs_shell(program):
        return "that word is shell syntax, so run the command through a shell", []
    if program == "jupyter":  # `gpudeck jupyter` supplies the name, so that is no typing error
        return "run `pip install jupyterlab`, or activate the environment that has it", []
    return "check its name, and that it is on the job's PATH", []


# The Python environment


def check_environment(draft: JobDraft) -> None:
    """Keep a job off the hosts that lack its venv or conda environment, unless all of them do.

    Such a host would run the job all the same, under some other Python further down the PATH. If no
    host has the environment, the job was probably submitted from a laptop for the hosts' own
    Python, so it only gets a warning.
    """
    prefix = _active_environment(draft.spec.request)
    lacking = _hosts_without_environment(draft, prefix) if prefix else []
    is_somewhere = bool(draft.answers.keys() - draft.spec.lacking - set(lacking))
    if is_somewhere:
        # A host that joins or answers later was not asked, so its agent looks at the start.
        draft.spec.python_environment = prefix
    if not lacking:
        return
    fact = f"The active environment {prefix} is missing on {list_hosts(lacking)}"
    if is_somewhere:
        draft.warn("env", f"{fact}, so the job will run elsewhere.")
        for host in lacking:
            draft.missing.setdefault(host, f"the active environment {prefix} is missing")
        draft.spec.lacking |= frozenset(lacking)
    else:
        draft.warn("env", f"{fact}; another Python will be used.")


def _active_environment(request: JobRequest) -> str | None:
    """Return the folder of the job's venv or conda environment. An image brings its own."""
    prefix = request.env.get("VIRTUAL_ENV") or request.env.get("CONDA_PREFIX")
    if not prefix or request.image or varies_by_member(request, prefix):
        return None
    return prefix


def _hosts_without_environment(draft: JobDraft, prefix: str) -> list[str]:
    answers = draft.answers
    lacking = {host for host, answer in answers.items() if prefix in answer.missing_folders}
    # The place of the program also tells an incomplete environment, and older agents report it.
    program = draft.spec.request.cmd[0]
    paths = {host: answer.program_path for host, answer in answers.items() if answer.program_path}
    folder = prefix.rstrip("/") + "/"
    outside = {host for host, path in paths.items() if not path.startswith(folder)}
    belongs_inside = len(outside) < len(paths) or program.startswith("python")
    if "/" not in program and belongs_inside:
        lacking |= outside
    return sorted(lacking)
