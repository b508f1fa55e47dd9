"""Prints the broker's checks of a job: a dry run, `why`, and the problems in a request."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpudeck import models
from gpudeck.display import hosts_text
from gpudeck.models.base import Problem
from gpudeck.models.state import State
from gpudeck.submitting.options import OPTIONS, default_of, equivalent_command, value_in
from gpudeck.submitting.shell import shell_command
from gpudeck.units import plural
from gpudeck_cli.output.table import Styled, TableColumn, print_fields, print_table
from gpudeck_cli.output.values import eta_fields, format_place, timing_lines, waiting_message
from gpudeck_cli.terminal import print_json, print_line, print_note, print_wrapped, warn

# From the best verdict to the worst, which is the order that hosts are listed in.
_VERDICT_STYLES = {"now": "green", "wait": "yellow", "never": "red"}
_MAX_HOSTS = 20
_SETTING_COLUMNS = (
    TableColumn("SETTING"),
    TableColumn("VALUE", min_width=20),
    TableColumn("FROM", min_width=20),
)


def print_dry_run(
    preflight: models.preflight.Preflight, args: Namespace, *, timings: bool = False
) -> int:
    """Print what a request would do, and return the exit code: 1 if it would be refused."""
    if args.json:
        print_json(preflight)
    else:
        _print_preflight(preflight)
        if timings:
            for text in ["", *timing_lines(preflight.timings)]:
                print_line(text)
        if preflight.validation.problems:
            print_note("")
        print_problems(preflight.validation.problems)
    return 0 if preflight.ok else 1


def print_why(why: models.preflight.Why) -> None:
    """Print what a job waits for, and each host's and card's verdict on the job."""
    if why.state is State.QUEUED:
        print_line(waiting_message(f"Job {why.job_id} waits", why.summary), "bold")
    else:
        print_line(f"Job {why.job_id}: {why.summary.rstrip('.')}.", "bold")
    if not why.state.is_final:
        print_fields(eta_fields(why))
    _print_hosts(why.hosts, with_cards=True)


def print_problems(problems: Iterable[Problem]) -> None:
    """Print errors and warnings on standard error, with each suggested fix as the flags to type."""
    for problem in problems:
        if problem.severity == "error":
            print_note(_message_with_flag(problem))
        else:
            warn(_message_with_flag(problem))
        flags = [(_flags_for(offer.changes), offer.label) for offer in problem.offers]
        if any("cwd" in offer.changes for offer in problem.offers):
            flags.append(("--snapshot", "Send a snapshot of this git work tree"))
        width = max((len(flag_text) for flag_text, _ in flags), default=0)
        for flag_text, description in flags:
            print_note(f"  {flag_text:{width}}  {description}", "cyan")


def _print_preflight(preflight: models.preflight.Preflight) -> None:
    print_line(*_headline(preflight))
    if preflight.ok:
        print_fields(eta_fields(preflight, starts_now=preflight.would_use_worker is not None))
    _print_hosts(preflight.hosts, with_cards=False)
    rows = _implied_settings(preflight.validation)
    if rows:
        print_line()
        print_table(_SETTING_COLUMNS, rows)


def _headline(preflight: models.preflight.Preflight) -> Styled:
    """Say whether the job would be refused, start or wait."""
    if not preflight.ok:
        return Styled("The job would be refused.", "red")
    count = preflight.array_count
    subject = "The job" if count == 1 else f"The first of {plural(count, 'job')}"
    place = format_place(preflight.would_use_worker, preflight.gpu_indices)
    if len(preflight.would_use_workers) > 1:
        place = hosts_text(preflight.would_use_workers)
    if place:
        verb = "keep running" if preflight.already_running else "start now"
        return Styled(f"{subject} would {verb} on {place}.", "green")
    if preflight.wait_reason:
        return Styled(waiting_message(f"{subject} would wait", preflight.wait_reason), "yellow")
    return Styled(f"{subject} would wait.", "yellow")


def _print_hosts(hosts: Sequence[models.preflight.HostVerdict], *, with_cards: bool) -> None:
    """Print each host's verdict and the reasons for it, best hosts first."""
    if hosts:
        print_line()
    best_first = sorted(hosts, key=lambda host: list(_VERDICT_STYLES).index(host.verdict))
    names = {host.host: _host_label(host) for host in best_first[:_MAX_HOSTS]}
    width = max(map(len, names.values()), default=0)
    for host in best_first[:_MAX_HOSTS]:
        prefix = f"{names[host.host]:{width}}  {host.verdict:5}  "
        print_wrapped(prefix, host.summary, _VERDICT_STYLES[host.verdict])
        for note in _host_notes(host, with_cards):
            print_wrapped(" " * len(prefix), note)
    if len(hosts) > _MAX_HOSTS:
        print_line(
            f"And {plural(len(hosts) - _MAX_HOSTS, 'more host')}; --json has them all.", "dim"
        )


def _host_label(host: models.preflight.HostVerdict) -> str:
    return host.host + (" (simulated)" if host.simulated else "")


def _host_notes(host: models.preflight.HostVerdict, with_cards: bool) -> list[str]:
    notes = [reason.text for reason in host.reasons if reason.text not in host.summary]
    if host.files == "not checked":
        notes.append("the folder and the program were not checked there")
    if with_cards and host.verdict != "never":
        notes += [f"GPU {card.index}, {card.model}: {card.text}" for card in host.cards]
    return notes


def _implied_settings(validation: models.preflight.Validation) -> list[list[str]]:
    """List the settings that the user did not type: from a project, a profile or earlier runs."""
    sources = {
        field: source
        for field, source in validation.sources.items()
        if source not in ("request", "default")
    }
    rows = []
    for option in OPTIONS:
        value = value_in(validation.effective, option.field)
        source = sources.get(option.field) or sources.get(option.field.partition(".")[0])
        if source and value not in (None, default_of(option)):
            rows.append([option.flag, " ".join(option.kind.write(value)), source])
    for field in ("cwd", "env", "priority"):
        value = validation.effective.get(field)
        if value and field in sources:
            rows.append([field, ", ".join(value) if field == "env" else str(value), sources[field]])
    return rows


def _message_with_flag(problem: Problem) -> str:
    """Return the problem's message, with a leading field name or label replaced by its flag."""
    for option in OPTIONS:
        if option.field == problem.field:
            names = rf"{re.escape(option.field)}(?=:| must)|{option.label}(?=:)"
            return re.sub(f"^(?:{names})", option.flag, problem.message)
    return problem.message


def _flags_for(changes: Mapping[str, Any]) -> str:
    """Return the flags that would make these changes to a request."""
    if "cmd" in changes and changes["cmd"] == shell_command(changes["cmd"][-1]):
        return "--shell"
    extra = []
    if changes.get("snapshot"):
        extra.append("--snapshot")
    elif "cwd" in changes:
        extra += ["--cwd", changes["cwd"]] if changes["cwd"] else ["--no-cwd"]
    if "env" in changes and not changes["env"]:
        extra.append("--no-env")
    return equivalent_command(changes, (), extra).removeprefix("gpudeck").strip()
