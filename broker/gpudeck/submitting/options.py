"""The table of job options, from which both the command line's flags and the form's fields come.

A new option needs one row in `_GROUPS`. The kinds of value come first in this file, and after the
table come the functions that turn typed options into a request and back.
"""

from __future__ import annotations

import csv
import io
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from gpudeck import units
from gpudeck.errors import BadValue
from gpudeck.refs import parse_ref
from gpudeck.signals import parse_signal
from gpudeck.submitting.shell import show_command

if TYPE_CHECKING:
    from gpudeck.models.request import JobOptions, JobRequest


Given = str | Sequence[str] | bool | None

_NOT_GIVEN = object()
# No argument of a command can hold this character.
_HIDDEN_COMMA = "\0"
# A quoted value is one token, so that its brackets do not count.
_AXIS_TOKEN = re.compile(r'(?:^|(?<=,)) *"(?:[^"]|"")*"|.', re.DOTALL)


@dataclass(frozen=True)
class Kind:
    """How one kind of value is read from the words after a flag, and written back.

    `read` takes back exactly what `write` gives.
    """

    metavar: str
    read: Callable[[Sequence[str]], Any]
    write: Callable[[Any], list[str]]
    repeats: bool = False


def _single(metavar: str, read: Callable[[str], Any], write: Callable[[Any], str] = str) -> Kind:
    """Make the kind of an option that has one value. If the flag is repeated, the last wins."""
    return Kind(metavar, lambda words: read(words[-1]), lambda value: [write(value)])


def _listed(metavar: str, read: Callable[[str], Any]) -> Kind:
    """Make the kind of an option whose values are separated by commas or by repeating the flag."""

    def read_all(words: Sequence[str]) -> list[Any]:
        items = (item.strip() for word in words for item in word.split(","))
        return [read(item) for item in items if item]

    return Kind(metavar, read_all, lambda items: [",".join(map(str, items))], repeats=True)


def text(metavar: str) -> Kind:
    """Make the kind of an option that takes any text."""
    return _single(metavar, str)


def _read_whole(typed: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", typed.strip()):
        raise BadValue(f"{typed!r} is not a whole number")
    return int(typed)


def _read_number(typed: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+", typed.strip()):
        raise BadValue(f"{typed!r} is not a number; write it like 4 or 0.5")
    return float(typed)


def _write_number(value: float) -> str:
    return f"{value:.12f}".rstrip("0").removesuffix(".")


def _write_size(gib: float | str) -> str:
    if isinstance(gib, str):
        return gib
    short = units.format_size(gib)
    return short if units.parse_size(short) == gib else f"{_write_number(gib)}G"


def _read_vram(typed: str) -> float | str:
    return "auto" if typed.strip().lower() == "auto" else units.parse_size(typed)


def _write_duration(seconds: float) -> str:
    short = units.format_duration(seconds)
    return short if units.parse_duration(short) == seconds else f"{_write_number(seconds)}s"


def _read_moment(typed: str) -> str:
    return units.parse_moment(typed, time.time(), ahead=True).isoformat()


def _write_moment(value: datetime | str) -> str:
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment.astimezone().replace(tzinfo=None).isoformat(timespec="seconds")


def _read_warning(typed: str) -> str:
    """Check `USR1` or `USR1@90`. `read_options` moves the time to a field of its own."""
    name, at, before = typed.partition("@")
    return parse_signal(name) + (f"@{_write_number(units.parse_duration(before))}" if at else "")


def _read_axis(typed: str) -> dict[str, Any]:
    """Read `KEY=A,B` as one axis of a sweep. Values are quoted as in CSV."""
    key, _, values = typed.partition("=")
    text = io.StringIO(_hide_bracketed_commas(values), newline="")
    try:
        rows = list(csv.reader(text, skipinitialspace=True, strict=True))
    except csv.Error:
        rows = []
    if not key.strip() or len(rows) != 1 or not rows[0]:
        raise BadValue(
            f"{typed!r} is not a key with values; write it like lr=0.1,0.01, "
            'with a value that holds a comma in "quotes"'
        )
    return {"key": key.strip(), "values": [cell.replace(_HIDDEN_COMMA, ",") for cell in rows[0]]}


def _hide_bracketed_commas(values: str) -> str:
    """Keep `[64,64]` in one piece for the CSV reader. An unclosed bracket is ordinary text."""
    tokens = _AXIS_TOKEN.findall(values)
    commas_by_open_bracket: list[list[int]] = []
    for place, token in enumerate(tokens):
        if token in ("(", "[", "{"):
            commas_by_open_bracket.append([])
        elif commas_by_open_bracket and token in (")", "]", "}"):
            for comma in commas_by_open_bracket.pop():
                tokens[comma] = tokens[comma].replace(",", _HIDDEN_COMMA)
        elif commas_by_open_bracket and "," in token:
            commas_by_open_bracket[-1].append(place)
    return "".join(tokens)


def _write_axis(axis: dict[str, Any]) -> str:
    def cell(value: str) -> str:
        plain = re.fullmatch(r'[^\s,"()\[\]{}]+', value)
        return value if plain else '"' + value.replace('"', '""') + '"'

    return f"{axis['key']}={','.join(map(cell, axis['values']))}"


SWITCH = Kind("", lambda words: words == ["yes"], lambda on: ["yes" if on else "no"])
WHOLE = _single("N", _read_whole)
NUMBER = _single("N", _read_number, _write_number)
SIZE = _single("SIZE", units.parse_size, _write_size)
VRAM = _single("SIZE", _read_vram, _write_size)
DURATION = _single("TIME", units.parse_duration, _write_duration)
MOMENT = _single("WHEN", _read_moment, _write_moment)
WARNING = _single("SIGNAL[@TIME]", _read_warning)
TAGS = _listed("TAG", str)
CODES = _listed("CODES", _read_whole)
JOBS = _listed("JOBS", lambda typed: str(parse_ref(typed)))
SWEEP = Kind(
    "KEY=A,B",
    lambda words: [_read_axis(word) for word in words],
    lambda axes: [_write_axis(axis) for axis in axes],
    repeats=True,
)


@dataclass(frozen=True)
class Option:
    """One job option, with its flag and its label in the form."""

    field: str
    """The option's place in a request, such as `gpus` or `requires.needs`."""
    flag: str
    label: str
    help: str
    kind: Kind
    group: str
    off_flag: str | None = None

    @property
    def is_switch(self) -> bool:
        return self.kind is SWITCH

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


# A row is: field, flag (or on/off flags), label in the form (13 characters at most), kind, help.
# fmt: off
_GROUPS: dict[str, list[tuple[str, str, str, Kind, str]]] = {
    "Resources": [
        ("gpus", "--gpus", "GPUs", WHOLE,
         "The number of whole GPUs, like 2. With several nodes, the number on each node."),
        ("vram_gb", "--vram", "VRAM", VRAM,
         "GPU memory, like 16G, or 'auto' (from past runs). Without --gpus: a share of one "
         "GPU. With --gpus: each GPU's minimum size."),
        ("exclusive", "--exclusive/--shared", "Exclusive", SWITCH,
         "Do not share this job's GPUs with other jobs."),
        ("cpus", "--cpus", "CPUs", NUMBER, "CPU cores to reserve, like 8 (default: 1)."),
        ("ram_gb", "--ram", "RAM", SIZE, "Host memory to reserve, like 32G."),
    ],
    "Placement": [
        ("nodes", "--nodes", "Nodes", WHOLE,
         "The number of hosts to run on at once (default: 1). GPUs, CPUs and RAM are per host."),
        ("first_node_only", "--first-node-only/--every-node", "First node", SWITCH,
         "Run the command only on the first node. The other nodes stay reserved until it ends."),
        ("host_pin", "--host", "Host", text("HOST"), "Run only on this host."),
        ("gpu_model", "--gpu-model", "GPU model", text("MODEL"),
         "Use only GPUs with these words in their name, like a100, or a100,h100 for either."),
        ("gpu_vendor", "--gpu-vendor", "GPU vendor", text("VENDOR"),
         "Use only this vendor's GPUs: nvidia or amd (default: nvidia, if the fleet has both)."),
        ("requires.needs", "--tag", "Tags", TAGS,
         "Run only on hosts that have all these tags, like nvlink,ssd."),
        ("requires.arch", "--arch", "Arch", text("ARCH"),
         "Run only on hosts with this CPU architecture, like x86_64."),
        ("requires.os", "--os", "OS", text("OS"),
         "Run only on hosts with this operating system, like linux."),
        ("spill_after_s", "--spill-after", "Spill after", DURATION,
         "Send the job to Slurm if its forecast wait here is longer than this, like 30m."),
        ("force", "--force", "Force", SWITCH, "Queue the job even if no known worker can run it."),
    ],
    "Labels": [
        ("name", "--name", "Name", text("NAME"), "A name to show in place of the command."),
        ("project", "--project", "Project", text("NAME"),
         "The project that the job counts towards and takes its defaults from."),
        ("profile", "--profile", "Profile", text("NAME"),
         "Apply a named set of options from the broker's config."),
    ],
    "Order": [
        ("priority_delta", "--priority", "Priority", WHOLE,
         "A number to add to the project's priority, like 5 or -5. Higher priorities start first."),
        ("hold", "--hold/--no-hold", "Hold", SWITCH,
         "Do not start the job until it is released with `gpudeck release`."),
        ("not_before", "--not-before", "Not before", MOMENT,
         "Do not start before this time, like 2h (from now), 18:00 or 2031-05-01T18:00."),
        ("depends_on", "--depends-on", "Depends on", JOBS,
         "Start after these jobs have completed successfully, like 7, 3-9 or A42."),
        ("depends_on_any_exit", "--any-exit/--no-any-exit", "Any exit", SWITCH,
         "With --depends-on, start after those jobs have ended, whether or not they succeeded."),
        ("after_end", "--after-end", "After end", JOBS,
         "Start after these jobs have ended, whether or not they succeeded."),
        ("after_failure", "--after-failure", "After failure", JOBS,
         "Run only if these jobs end without success."),
        ("after_each", "--after-each", "After each", JOBS,
         "For an array: start each member after the member with the same index in this array, "
         "like A42, has completed."),
        ("input_from", "--input-from", "Input from", JOBS,
         "Start after these jobs have completed, with a copy of the files that they wrote in "
         "their private folders."),
        ("preemptible", "--preemptible/--no-preemptible", "Preemptible", SWITCH,
         "Allow a job with a higher priority to stop this job and take its place."),
        ("requeue", "--requeue/--no-requeue", "Requeue", SWITCH,
         "Queue the job again after it is preempted (default: on)."),
    ],
    "Array": [
        ("count", "--count", "Count", WHOLE,
         "Submit an array of this many jobs, with {i} in the command replaced by 0, 1, 2..."),
        ("sweep", "--sweep", "Sweep", SWEEP,
         "Submit one job for each value, like lr=0.1,0.01, with {lr} in the command replaced by "
         "the value. Repeat for more keys."),
        ("sweep_mode", "--sweep-mode", "Sweep mode", text("MODE"),
         "How to combine sweep keys: 'product' runs every combination (default); 'zip' pairs the "
         "values by position."),
        ("max_parallel", "--max-parallel", "Max parallel", WHOLE,
         "Run at most this many of the array's members at once."),
        ("max_failures", "--max-failures", "Max failures", WHOLE,
         "Hold the array's remaining members after this many have failed."),
    ],
    "Limits": [
        ("max_wall_s", "--max-wall", "Time limit", DURATION,
         "Stop the job after it has run for this long, like 1h30m or 3d."),
        ("warn_signal", "--warn-signal", "Warn signal", WARNING,
         "Send this signal before the time limit, like USR1, or USR1@90 for 90 seconds before."),
        ("warn_before_s", "--warn-before", "Warn before", DURATION,
         "How long before the time limit to send the warning signal (default: 60s)."),
        ("idle_timeout_s", "--idle-timeout", "Idle timeout", DURATION,
         "Stop the job if it prints nothing for this long, like 30m."),
        ("scheduling_timeout_s", "--scheduling-timeout", "Max wait", DURATION,
         "Remove the job from the queue if it has not started after this long, like 12h."),
        ("checkpoint_grace_s", "--grace", "Grace time", DURATION,
         "The time between SIGTERM and SIGKILL whenever the job is stopped, in which it can save "
         "a checkpoint (default: 30s)."),
    ],
    "Retries": [
        ("max_retries", "--retries", "Retries", WHOLE,
         "How many times to run the job again after it fails (default: 0)."),
        ("max_timeout_retries", "--timeout-retries", "Limit retries", WHOLE,
         "How many times to queue the job again, with its checkpoint, after it reaches its time "
         "limit (default: 0)."),
        ("retry_delay_s", "--retry-delay", "Retry delay", DURATION,
         "How long to wait before a retry, like 5m (default: no delay)."),
        ("retry_on_oom", "--retry-on-oom/--no-retry-on-oom", "Retry on OOM", SWITCH,
         "If CUDA runs out of memory, run the job again with more VRAM."),
        ("stop_on_nan", "--stop-on-nan/--no-stop-on-nan", "Stop on NaN", SWITCH,
         "Stop the job and mark it failed if the loss that it prints stays NaN or infinite."),
        ("requires.idempotent", "--idempotent/--no-idempotent", "Idempotent", SWITCH,
         "The job is safe to run twice, so queue it again if its host is lost."),
        ("success_codes", "--success-codes", "Success codes", CODES,
         "Exit codes that count as success, like 0,3 (default: 0)."),
        ("retry_codes", "--retry-codes", "Retry codes", CODES,
         "Retry only after these exit codes, like 1,75."),
        ("fail_codes", "--fail-codes", "Fail codes", CODES,
         "Never retry after these exit codes, like 2."),
    ],
    "Container and streams": [
        ("image", "--image", "Image", text("IMAGE"),
         "Run the job in this container image, like python:3.12."),
        ("job_token", "--job-token/--no-job-token", "Job token", SWITCH,
         "Let the job run gpudeck commands as you, with a token that expires when the job ends."),
        ("tty", "--tty/--no-tty", "Terminal", SWITCH,
         "Run on a terminal, so that progress bars are drawn and breakpoint() waits for `gpudeck "
         "attach`."),
        ("interactive", "--interactive/--no-interactive", "Interactive", SWITCH,
         "Treat the job as an interactive session: keep its output private, and stop it when it "
         "is left unused."),
        ("stdin", "--stdin-file", "Stdin", text("PATH"),
         "Read standard input from this file on the job's host."),
        ("stdout", "--stdout", "Stdout", text("PATH"),
         "Write standard output to this file on the job's host."),
        ("stderr", "--stderr", "Stderr", text("PATH"),
         "Write standard error to this file on the job's host."),
    ],
}
# fmt: on

OPTIONS = tuple(
    Option(
        field, flags.partition("/")[0], label, help, kind, group, flags.partition("/")[2] or None
    )
    for group, rows in _GROUPS.items()
    for field, flags, label, kind, help in rows
)


def read_options(given: Mapping[str, Given]) -> dict[str, Any]:
    """Turn typed options into fields of a request, reporting every fault at once.

    Only what was given is returned, so that defaults apply. Empty text becomes None, which resets a
    field.
    """
    from gpudeck.models.base import Problem
    from gpudeck.models.validation import refusal

    fields: dict[str, Any] = {}
    problems = []
    for option in OPTIONS:
        typed = given.get(option.field)
        if typed is None or typed in ((), []):
            continue
        try:
            _put(fields, option.field, _read(option, typed))
        except BadValue as error:
            problems.append(Problem(field=option.field, message=f"{option.label}: {error}."))
    if problems:
        raise refusal(problems)
    signal, at, before_s = (fields.get("warn_signal") or "").partition("@")
    if at:
        fields |= {"warn_signal": signal, "warn_before_s": float(before_s)}
    return fields


def build_request(fields: Mapping[str, Any]) -> JobRequest:
    """Validate fields as a request."""
    from gpudeck.models.request import JobRequest
    from gpudeck.models.validation import validated

    requires = {k: v for k, v in (fields.get("requires") or {}).items() if v is not None}
    return validated(JobRequest, {**fields, "requires": requires or None})


def value_in(fields: Mapping[str, Any], field: str, missing: Any = None) -> Any:
    """Look up a field, which may be nested as `requires.needs` is."""
    outer, _, inner = field.rpartition(".")
    return ((fields.get(outer) or {}) if outer else fields).get(inner, missing)


def chosen_values(job: JobOptions) -> dict[Option, Any]:
    """Return the options of a job that differ from a bare command's."""
    fields = job.model_dump(mode="json")
    values = {option: value_in(fields, option.field) for option in OPTIONS}
    return {o: value for o, value in values.items() if value not in (None, default_of(o))}


def describe_options(job: JobOptions) -> list[tuple[str, str]]:
    """Return the label and text of each option that a job has set."""
    chosen = chosen_values(job).items()
    return [(option.label, " ".join(option.kind.write(value))) for option, value in chosen]


def default_of(option: Option) -> Any:
    """Return an option's value in a bare request."""
    return value_in(_defaults(), option.field)


@cache
def _defaults() -> dict[str, Any]:
    """Return the defaults of a request's fields, without the cost of building its validator."""
    from gpudeck.models.request import JobRequest, Requires

    def defaults(model: type[JobRequest | Requires]) -> dict[str, Any]:
        return {name: field.default for name, field in model.model_fields.items()}

    return defaults(JobRequest) | {"requires": defaults(Requires)}


def _read(option: Option, typed: str | Sequence[str] | bool) -> Any:
    if isinstance(typed, bool):
        return typed
    words = [word for word in ([typed] if isinstance(typed, str) else typed) if word.strip()]
    return option.kind.read(words) if words else None


def _put(fields: dict[str, Any], field: str, value: Any) -> None:
    outer, _, inner = field.rpartition(".")
    (fields.setdefault(outer, {}) if outer else fields)[inner] = value


def equivalent_command(
    fields: Mapping[str, Any], verb: Sequence[str] = ("submit",), extra: Sequence[str] = ()
) -> str:
    """Write the `gpudeck` command that asks for the same as these fields.

    `extra` has the flags for what the fields do not tell: folder, environment and files.
    """
    words = ["gpudeck", *verb]
    for option in OPTIONS:
        value = value_in(fields, option.field, _NOT_GIVEN)
        if value is not _NOT_GIVEN:
            words += _words(option, value)
    words += extra
    return show_command([*words, "--", *fields["cmd"]] if fields.get("cmd") else words)


def _words(option: Option, value: Any) -> list[str]:
    if option.is_switch:
        flag = option.flag if value else option.off_flag
        return [flag] if flag and value is not None else []
    texts = [""] if value is None else option.kind.write(value)
    return [word for text in texts for word in flag_with_value(option.flag, text)]


def flag_with_value(flag: str, value: str) -> list[str]:
    """Join a flag and its value, with `=` if the value would otherwise look like a flag."""
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]
