"""Check the config, the connection, the token, versions, the clock, GPUs, containers and disks.

It starts one trial process, as it would a job, and changes nothing. It exits with 1 if it finds a
fault, and with 0 on warnings.
"""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from gpudeck.ansi import one_line
from gpudeck.home import Home
from gpudeck.units import plural
from gpudeck_cli.doctor.finding import Finding
from gpudeck_cli.parser import Parser
from gpudeck_cli.terminal import line, paint, print_json, width

EXAMPLES = """
gpudeck doctor
gpudeck doctor --json
"""

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "fault": "red"}
_MARGIN = 21


def arguments(parser: Parser) -> None:
    parser.add_json()


def run(args: Namespace) -> int:
    findings = []
    for finding in _examine(Home.find(), args.url):
        findings.append(finding)
        if not args.json:
            _show(finding)
    faults, warnings = (sum(f.status == kind for f in findings) for kind in ("fault", "warning"))
    if args.json:
        print_json({"ok": not faults, "findings": [asdict(finding) for finding in findings]})
    else:
        line()
        counts = f"{plural(faults, 'fault')} and {plural(warnings, 'warning')}."
        line(counts if faults or warnings else "All is well.")
    return 1 if faults else 0


def _examine(home: Home, url: str | None) -> Iterator[Finding]:
    from gpudeck_cli.doctor import broker, machine, settings, trial

    yield from settings.check_config(home)
    yield from broker.check_broker(home, url)
    yield from machine.check_cards()
    agent = settings.agent_settings(home)
    yield from machine.check_containers(agent)
    yield from machine.check_disks(home, agent)
    yield from trial.check_job_start()
    yield from machine.check_services(home)


def _show(finding: Finding) -> None:
    lines = [one_line(finding.detail)]
    if (room := (width() or 0) - _MARGIN) > _MARGIN:
        lines = textwrap.wrap(lines[0], room, break_long_words=False, break_on_hyphens=False)
    status = paint(f"{finding.status:9}", _STYLES[finding.status], sys.stdout)
    print(f"{status}{finding.check:12}" + f"\n{' ' * _MARGIN}".join(lines), flush=True)
