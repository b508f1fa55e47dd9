import argparse
import shlex

import pytest

from gpudeck.errors import Refused
from gpudeck.models.request import JobRequest, Requires
from gpudeck.submitting.options import (
    OPTIONS,
    build_request,
    describe_options,
    equivalent_command,
    read_options,
)
from gpudeck_cli.commands import submit
from gpudeck_cli.job_flags import given_fields
from gpudeck_cli.parser import Parser

SAMPLES = {
    "": [True],
    "N": ["3"],
    "SIZE": ["16G", "1.37", "500M", "0"],
    "TIME": ["90m", "1d3h5s", "0.25"],
    "WHEN": ["2031-05-01T18:00"],
    "SIGNAL[@TIME]": ["USR1", "sigusr2@90", "15@2m"],
    "TAG": ["a100, nvlink"],
    "CODES": ["0,75"],
    "JOBS": ["7,3-9,A42"],
    "KEY=A,B": [["lr=0.1,0.01", 'text="a,b", "say ""hi""",""']],
}
TEXTS = ["plain", "two words", "-x", "[/b] it's"]

# These are worked out from the user's surroundings, not typed as one value.
GATHERED = (
    *("cmd", "cwd", "env", "literal_env", "umask", "rlimits", "nice", "local_warnings"),
    *("files", "snapshot", "snapshot_root", "git_commit", "git_dirty", "dry_run", "submitted_via"),
    *("script", "slurm"),
)
# Only programs send these: `requires.gpu` says no more than `gpus` does.
FOR_PROGRAMS = ("requires.gpu", "session_id", "fast_path")


def fields_from_command_line(line):
    parser = Parser("gpudeck submit")
    submit.add_submit_arguments(parser)
    return given_fields(parser.read(shlex.split(line)[2:], argparse.Namespace()))


def test_every_field_of_a_request_has_an_option_or_a_reason_to_have_none():
    fields = {*JobRequest.model_fields, *(f"requires.{name}" for name in Requires.model_fields)}
    covered = [*(option.field for option in OPTIONS), *GATHERED, *FOR_PROGRAMS, "requires"]
    assert sorted(covered) == sorted(fields)


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.field)
def test_the_equal_command_asks_for_the_same(option):
    off = [False] if option.off_flag else []
    for typed in SAMPLES.get(option.kind.metavar, TEXTS) + off:
        fields = read_options({option.field: typed}) | {"cmd": ["echo", "a b", "--gpus"]}
        assert fields_from_command_line(equivalent_command(fields)) == fields


def test_values_are_read_as_people_type_them():
    given = {"vram_gb": " 16 GB ", "max_wall_s": "01:30:00", "requires.needs": ["a,b", "c"]}
    request = build_request(read_options(given) | {"cmd": ["true"]})
    assert (request.vram_gb, request.max_wall_s) == (16, 5400)
    assert request.requires.needs == ["a", "b", "c"]


def test_empty_text_resets_a_field_and_nothing_given_leaves_it_alone():
    assert read_options({"gpus": " ", "name": None, "sweep": []}) == {"gpus": None}
    assert fields_from_command_line(equivalent_command({"gpus": None})) == {"gpus": None}


def test_every_fault_is_told_at_once_with_its_field():
    given = {"gpus": "1.5", "vram_gb": "lots", "cpus": "nan", "sweep": ["lr"], "depends_on": "9-3"}
    with pytest.raises(Refused) as refusal:
        read_options(given)
    assert {problem.field for problem in refusal.value.problems} == set(given)
    assert "VRAM: 'lots' is not a size" in str(refusal.value)


def test_a_job_is_described_by_what_differs_from_a_bare_command():
    request = JobRequest(cmd=["x"], vram_gb=0.5, cpus=1, requeue=False, max_wall_s=5400)
    assert describe_options(request) == [
        ("VRAM", "512M"),
        ("Requeue", "no"),
        ("Time limit", "1h30m"),
    ]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("[64,64], [1, [2,3]]", ["[64,64]", "[1, [2,3]]"]),
        ('(0.9,0.99),{"a": 1, "b": "x,y"},none', ["(0.9,0.99)", '{"a": 1, "b": "x,y"}', "none"]),
        ('["a","b"],["c"]', ['["a","b"]', '["c"]']),
        ('"[a","b]"', ["[a", "b]"]),
        (":),:(,[1,2]", [":)", ":(", "[1,2]"]),
    ],
)
def test_commas_in_brackets_do_not_separate_sweep_values(typed, values):
    fields = read_options({"sweep": [f"k={typed}"]})
    assert fields == {"sweep": [{"key": "k", "values": values}]}
    assert fields_from_command_line(equivalent_command(fields)) == fields
