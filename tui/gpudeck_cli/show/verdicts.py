"""What each host says to a job: the dry run, and `why`."""

from collections.abc import Sequence

from gpudeck.models.preflight import HostVerdict, Preflight, Validation, Why
from gpudeck.models.state import State
from gpudeck.submitting.options import OPTIONS, default_of, value_in
from gpudeck.units import plural
from gpudeck_cli.show import values
from gpudeck_cli.show.table import Column, Styled, print_fields, print_table
from gpudeck_cli.terminal import line, wrapped

_STYLES = {"now": "green", "wait": "yellow", "never": "red"}
_MOST_HOSTS = 20
_SETTINGS = (Column("SETTING"), Column("VALUE", least=20), Column("FROM", least=20))


def print_preflight(preflight: Preflight) -> None:
    line(*_headline(preflight))
    if preflight.ok:
        print_fields(values.eta_fields(preflight))
    _print_hosts(preflight.hosts, with_cards=False)
    if rows := _settings(preflight.validation):
        line()
        print_table(_SETTINGS, rows)


def print_why(why: Why) -> None:
    waits = " waits" if why.state is State.QUEUED else ""
    line(f"Job {why.job_id}{waits}: {why.summary.rstrip('.')}.", "bold")
    if not why.state.is_final:
        print_fields(values.eta_fields(why))
    _print_hosts(why.hosts, with_cards=True)


def _headline(preflight: Preflight) -> Styled:
    count = preflight.array_count
    subject = "It" if count == 1 else f"The first of {plural(count, 'job')}"
    if not preflight.ok:
        return Styled("It would be refused.", "red")
    if where := values.place(preflight.would_use_worker, preflight.gpu_indices):
        verb = "keep running" if preflight.already_running else "start now"
        return Styled(f"{subject} would {verb} on {where}.", "green")
    reason = f": {preflight.wait_reason.rstrip('.')}" if preflight.wait_reason else ""
    return Styled(f"{subject} would wait{reason}.", "yellow")


def _print_hosts(hosts: Sequence[HostVerdict], *, with_cards: bool) -> None:
    if hosts:
        line()
    best_first = sorted(hosts, key=lambda host: list(_STYLES).index(host.verdict))
    names = {host.host: _marked(host) for host in best_first[:_MOST_HOSTS]}
    size = max(map(len, names.values()), default=0)
    for host in best_first[:_MOST_HOSTS]:
        lead = f"{names[host.host]:{size}}  {host.verdict:5}  "
        wrapped(lead, host.summary, _STYLES[host.verdict])
        for note in _notes(host, with_cards):
            wrapped(" " * len(lead), note)
    if len(hosts) > _MOST_HOSTS:
        line(f"And {plural(len(hosts) - _MOST_HOSTS, 'more host')}; --json has them all.", "dim")


def _marked(host: HostVerdict) -> str:
    return host.host + (" (simulated)" if host.simulated else "")


def _notes(host: HostVerdict, with_cards: bool) -> list[str]:
    notes = [reason.text for reason in host.reasons if reason.text not in host.summary]
    if host.files == "not checked":
        notes.append("the folder and the program were not checked there")
    if with_cards and host.verdict != "never":
        notes += [f"card {card.index}, {card.model}: {card.text}" for card in host.cards]
    return notes


def _settings(validation: Validation) -> list[list[str]]:
    """Those that the user did not type: from a project, a profile or earlier runs."""
    given = {k: v for k, v in validation.sources.items() if v not in ("request", "default")}
    rows = []
    for option in OPTIONS:
        value = value_in(validation.effective, option.field)
        source = given.get(option.field) or given.get(option.field.partition(".")[0])
        if source and value not in (None, default_of(option)):
            rows.append([option.flag, " ".join(option.kind.write(value)), source])
    for field in ("cwd", "env", "priority"):
        if field in given and (value := validation.effective.get(field)):
            rows.append([field, ", ".join(value) if field == "env" else str(value), given[field]])
    return rows
