"""Predicts the run time of a `ctest` command from CTest's own records of its tests."""

import re
from math import inf
from os import cpu_count
from pathlib import Path

from gpudeck.command_parsing import command_kind, inner_command

_MAX_FILE_BYTES = 8 * 1024 * 1024
_LONG_NAMES = {"--tests-regex": "-R", "--exclude-regex": "-E", "--parallel": "-j"}
_OPTION = re.compile(r"(--test-dir|--tests-regex|--exclude-regex|--parallel|-R|-E|-j)=?(.*)", re.S)
# These choose other tests than the cost file can tell, or run none, or run them again and again.
_UNPREDICTABLE_OPTION = re.compile(
    r"-(?:N|L|LE|I|S|D|U)|--(?:show-only|label-|preset|tests-information|tests-from-file|script"
    r"|dashboard|union|repeat|build-and-test|help|version|print-labels).*"
)
_CHANGE_OF_FOLDER = re.compile(r"(?:^|[;&\n(])\s*cd +([\w./+-]+) *(?=[;&\n])")
_COST = re.compile(r"^(.+) \d+ (\d+(?:\.\d+)?(?:e[-+]\d\d)?)$", re.M)
_LOGGED_TIME = re.compile(r'^Test time = +(\d+\.\d+) sec\n-+\nTest Passed\.\n"(.+)" end time', re.M)


def expected_seconds(cmd: list[str], cwd: str | None) -> float | None:
    """Return how long a ctest command should take.

    The result is None for any other command, and if CTest has no record of the selected tests.
    """
    words = list(inner_command(cmd)[1:])
    if command_kind(cmd) != "ctest" or any(map(_UNPREDICTABLE_OPTION.fullmatch, words)):
        return None
    options = _parse_options(words)
    folders = _CHANGE_OF_FOLDER.findall(cmd[-1].partition("ctest")[0])
    build = Path(cwd or "", *folders, options.get("--test-dir", ""))
    if cwd is None and not build.is_absolute():
        return None
    try:
        costs = _selected_costs(
            _read_costs(build / "Testing" / "Temporary", "--rerun-failed" in words), options
        )
    except re.error:
        return None
    return max(sum(costs) / _parallelism(options), *costs) if sum(costs) > 0 else None


def _parse_options(words: list[str]) -> dict[str, str]:
    """Return the options that decide which tests run and how many at once, by short name."""
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        match = _OPTION.fullmatch(word)
        if match:
            options[_LONG_NAMES.get(match[1], match[1])] = match[2] or following
    return options


def _parallelism(options: dict[str, str]) -> float:
    text = options.get("-j", "1")
    if not re.fullmatch(r"[0-9]{1,9}", text):
        return cpu_count() or 1
    return int(text) or inf


def _read_costs(folder: Path, only_failed: bool) -> dict[str, float]:
    """Return the seconds that each test takes, by name."""
    table, _, failed = f"\n{_read_text(folder / 'CTestCostData.txt')}".partition("\n---")
    costs = {name: float(cost) for name, cost in _COST.findall(table)}
    # A serial run averages each new time with zeros, so the costs shrink. The log has the truth.
    for seconds, name in _LOGGED_TIME.findall(_read_text(folder / "LastTest.log")):
        costs[name] = max(costs.get(name, 0.0), float(seconds))
    return {name: costs.get(name, 0.0) for name in failed.splitlines()} if only_failed else costs


def _selected_costs(costs: dict[str, float], options: dict[str, str]) -> list[float]:
    wanted = re.compile(options.get("-R", ""))
    unwanted = re.compile(options.get("-E") or "(?!)")
    return [
        cost for name, cost in costs.items() if wanted.search(name) and not unwanted.search(name)
    ]


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():
            return ""
        with path.open(errors="replace") as file:
            return file.read(_MAX_FILE_BYTES)
    except (OSError, ValueError):
        return ""
