"""What each host says to a job: the dry run, and `why`."""

from collections.abc import Sequence
from typing import Any

from gpudeck.submitting.options import OPTIONS
from gpudeck.units import plural
from gpudeck.wire.preflight import HostVerdict, Preflight, Validation, Why
from gpudeck_cli.show import values
from gpudeck_cli.show.table import Column, Styled, print_fields, print_table
from gpudeck_cli.terminal import line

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
    line(why.summary, "bold")
    if not why.state.is_final:
        print_fields(values.eta_fields(why))
    _print_hosts(why.hosts, with_cards=True)


def _headline(preflight: Preflight) -> Styled:
    count = preflight.array_count
    subject = "It" if count == 1 else f"The first of {plural(count, 'job')}"
    if not preflight.ok:
        return Styled("It would be refused.", "red")
    if where := values.place(preflight.would_use_worker, preflight.gpu_indices):
        return Styled(f"{subject} would start now on {where}.", "green")
    reason = f": {preflight.wait_reason.rstrip('.')}" if preflight.wait_reason else ""
    return Styled(f"{subject} would wait{reason}.", "yellow")


def _print_hosts(hosts: Sequence[HostVerdict], *, with_cards: bool) -> None:
    if hosts:
        line()
    best_first = sorted(hosts, key=lambda host: list(_STYLES).index(host.verdict))
    print_fields(row for host in best_first[:_MOST_HOSTS] for row in _host_rows(host, with_cards))
    if len(hosts) > _MOST_HOSTS:
        line(f"And {plural(len(hosts) - _MOST_HOSTS, 'more host')}; --json has them all.", "dim")


def _host_rows(host: HostVerdict, with_cards: bool) -> list[tuple[str, Styled]]:
    name = host.host + (" (simulated)" if host.simulated else "")
    notes = [reason.text for reason in host.reasons if reason.text not in host.summary]
    if host.files == "not checked":
        notes.append("the folder and the program were not checked there")
    if with_cards:
        notes += [f"card {card.index}, {card.model}: {card.text}" for card in host.cards]
    verdict = Styled(f"{host.verdict:5}  {host.summary}", _STYLES[host.verdict])
    return [(name, verdict), *(("", Styled(f"{'':7}{note}", "")) for note in notes)]


def _settings(validation: Validation) -> list[list[str]]:
    return [
        [*_setting(field, value), validation.sources[field]]
        for field, value in validation.effective.items()
        if field in validation.sources and value not in (None, [], {})
    ]


def _setting(field: str, value: Any) -> tuple[str, str]:
    for option in OPTIONS:
        if option.field == field:
            return option.flag, " ".join(option.kind.write(value))
    return field, str(value)
