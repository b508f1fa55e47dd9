"""From a batch script and its options to a request, with no broker."""

import codecs
import io
import random
import shlex
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from gpudeck.errors import GpudeckError, Refused
from gpudeck.slurm_tasks import fill_pattern
from gpudeck_slurm.batch_script import read_directives, read_script
from gpudeck_slurm.install import write_commands
from gpudeck_slurm.job_options import (
    check_options,
    expand_tres_per_task,
    options_from_variables,
    parse_arguments,
)
from gpudeck_slurm.job_request import make_request

SCRIPT = "#!/bin/bash\n# café\n#SBATCH -J 'my job' --time=5 # it's short\n\n#SBATCH -c2\necho é\n"


class SmallFleet:
    """What `make_request` asks of a client: three hosts, and no jobs."""

    def workers(self):
        sizes = {"a": (8, 2, []), "b": (8, 2, []), "c": (16, 4, ["big"])}
        return [
            SimpleNamespace(host=host, kind="host", cpus=cpus, gpus=[0] * n, ram_gb=64, tags=tags)
            for host, (cpus, n, tags) in sizes.items()
        ]

    def job(self, job_id):
        raise Refused("No such job.", 404)


@pytest.fixture(autouse=True)
def small_environment(tmp_path, monkeypatch):
    write_commands(tmp_path)
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path), "GPUDECK_HOME": str(tmp_path)})


def request_of(script):
    options = expand_tres_per_task(read_directives(script).options)
    check_options(options)
    return make_request("sbatch", SmallFleet(), None, options, {"cmd": ["x"], "name": "x"})


def request_for(line):
    return request_of(f"#!/bin/sh\n#SBATCH {line}\n")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-t 90", {"max_wall_s": 5400}),
        ("-t 1:30", {"max_wall_s": 120}),
        ("--time\u00a02:00:00\u00a0", {"max_wall_s": 7200}),
        ("--time=1-2", {"max_wall_s": 93600}),
        ("--time=1-2:30", {"max_wall_s": 95400}),
        ("--time=UNLIMITED", {"max_wall_s": None}),
        ("--mem=2048", {"ram_gb": 2}),
        ("--mem=4GB", {"ram_gb": 4}),
        ("-n2 -c3 --mem-per-cpu=1g", {"cpus": 6, "ram_gb": 6, "nodes": 1}),
        ("--gres=gpu", {"gpus": 1}),
        ("--gres gpu:a100", {"gpus": 1, "gpu_model": "a100"}),
        ("--gres=gres/gpu:2080ti:2", {"gpus": 2, "gpu_model": "2080ti"}),
        ("-G h100:4 -N2", {"gpus": 2, "nodes": 2, "first_node_only": True}),
        ("--gpus=4 --gpus-per-node=2", {"gpus": 2, "nodes": 2}),
        ("--gpus-per-task=1 -n6", {"gpus": 2, "nodes": 3, "cpus": 2}),
        ("--tres-per-task=cpu=2,gres/gpu=1 -n2", {"gpus": 2, "cpus": 4}),
        ("-G2 --cpus-per-gpu=3 --mem-per-gpu=2G", {"cpus": 6, "ram_gb": 4}),
        ("-G2 --ntasks-per-gpu=2", {"cpus": 4}),
        ("-n8 --ntasks-per-node=4", {"nodes": 2, "cpus": 4}),
        ("-N2 -n1", {"nodes": 1}),
        ("-G1 -C 'a100|v100'", {"gpu_model": "a100,v100"}),
        ("-p big --exclusive", {"cpus": 16, "gpus": 4}),
        ("-x a,b,gone[1-3]", {"host_pin": "c"}),
        ("-x gone[1-3]", {"host_pin": "any"}),
        ("-a 1,5-9:2%2", {"count": 4, "max_parallel": 2}),
        ("--signal=B:10@30", {"warn_signal": "USR1", "warn_before_s": 30}),
        (
            "--no-requeue --nice=5 -A lab",
            {"requeue": False, "priority_delta": -5, "project": "lab"},
        ),
        ("--part=all --wckey x --hint=nomultithread", {"cpus": 1, "job_token": True}),
    ],
)
def test_options_have_slurms_meaning_and_units(line, expected):
    request = request_for(line)
    assert {name: getattr(request, name) for name in expected} == expected


def test_begin_is_a_moment():
    wait = request_for("--begin=now+2hours").not_before - datetime.now(UTC)
    assert timedelta(hours=1.9) < wait <= timedelta(hours=2)
    assert request_for("-b 4:30pm").not_before.astimezone().strftime("%H:%M") == "16:30"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hetjob", "heterogeneous"),
        ("--licenses=matlab", "--licenses is not supported"),
        ("--gres=mps:50", "not 'mps'"),
        ("--mem=1G --mem-per-cpu=1G", "mutually exclusive"),
        ("--time=2h", "Invalid --time"),
        ("--array=9-1", "Invalid --array"),
        ("--array=0-999999", "at most 100,000"),
        ("--gpu=1", "ambiguous"),
        ("--partion=x", "line 2: .*did you mean '--partition'"),
        ("–time=5", "plain hyphens"),
        ("--time = 5", "Invalid directive"),
        ("-J", "requires an argument"),
        ("-J 'open", "No closing quotation"),
        ("-p gpu", "invalid partition"),
        ("-C fast", "no host has the tag 'fast'"),
        ("--exclusive", "--exclusive is not supported"),
        ("-x a", "--exclude is not supported"),
        ("-w a,b", "--nodelist with several"),
        ("-d afterok:7", "there is no job 7"),
        ("-d afterok:7?afterok:8", "--dependency with"),
        ("-N1 -n4 --ntasks-per-node=2", "need 2 nodes"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(GpudeckError, match=message):
        request_for(line)


def test_what_has_no_effect_is_warned_of():
    options, warnings = read_directives("#!/bin/sh\n#SBATCH --mail-type=END\nls\n#SBATCH -G1\n")
    assert "line 4 is ignored" in warnings[0] and "gpus" not in options
    assert "--mail-type has no effect" in check_options(options)[0]
    assert not read_directives("#!/bin/sh\nsbatch <<E\n#SBATCH -G1\nE\n").warnings


def test_a_flag_beats_a_variable_which_beats_a_directive():
    directives = read_directives("#SBATCH -t1 -Ja -Aa --mem=1 --no-requeue").options
    variables = options_from_variables("sbatch", {"SBATCH_TIMELIMIT": "2", "SBATCH_JOB_NAME": "b"})
    flags, rest = parse_arguments("sbatch", ["-HJc", "--mem-per-cpu", "3", "--requeue", "f", "-t9"])
    expected = {"time": "2", "job-name": "c", "account": "a", "mem-per-cpu": "3"}
    assert flags.over(variables.over(directives)) == expected | {"hold": "", "requeue": ""}
    assert rest == ["f", "-t9"]


@pytest.mark.parametrize(
    "data",
    [
        SCRIPT.replace("\n", "\r\n").encode(),
        SCRIPT.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-16"),
        b"\n" + SCRIPT.encode(),
    ],
)
def test_a_script_is_the_same_however_it_was_saved(data):
    assert read_script(io.BytesIO(data)) == SCRIPT
    assert read_directives(SCRIPT) == (
        {"job-name": "my job", "time": "5", "cpus-per-task": "2"},
        [],
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SCRIPT.encode("latin-1"), "not UTF-8"),
        (b"echo\n", "first line must be #!"),
        (b" \n", "empty"),
        (b"#!/bin/sh\n" + b"#" * 2**20, "over 1 MiB"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_script_is_refused_with_the_cause(data, message):
    with pytest.raises(GpudeckError, match=message):
        read_script(io.BytesIO(data))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("%x-%4j.%t", "a-0007.0"), ("%A_%a%%", "5_12%"), ("%J-%s-%q", "7-batch-%q"), ("\\%j", "%j")],
)
def test_file_patterns(pattern, name):
    job = {"JOB_ID": "7", "JOB_NAME": "a", "ARRAY_JOB_ID": "5", "ARRAY_TASK_ID": "12"}
    assert fill_pattern(pattern, {f"SLURM_{key}": value for key, value in job.items()}) == name


def test_any_directives_give_a_request_or_a_message():
    flags = """
        -N -n -c -t -G -a -d -b -C -p -w -x -J -o -D -A --mem --mem-per-cpu --mem-per-gpu --gres
        --gpus-per-node --gpus-per-task --ntasks-per-node --ntasks-per-gpu --cpus-per-gpu --signal
        --export --nice --deadline --open-mode --exclusive --tres-per-task --comment --mincpus -- -
    """.split()  # noqa: SIM905
    pieces = [*"0112248:,-%@=+[]|&*'\"\\#_. \t\0é²٣", "9" * 9, "9" * 400, "gpu", "G", "USR1", "now"]
    pieces += ["afterok", "big", "ALL", "days", "2031-05-01", "0001-01-01", "\u00a0", "\r"]
    draw = random.Random(18)
    accepted = 0
    for _ in range(2500):
        lines = [
            draw.choice(flags)
            + draw.choice(["=", " ", " ", ""])
            + "".join(draw.choices(pieces, k=draw.choice([1, 1, 2, 3, 6])))
            for _ in range(draw.randint(1, 3))
        ]
        try:
            request = request_of("".join(f"#SBATCH {line}\n" for line in lines))
        except GpudeckError as error:
            assert str(error)
        else:
            accepted += 1
            assert request.slurm.task_count(request.nodes) >= request.nodes
    assert accepted > 100


def test_any_quoted_value_comes_back_whole():
    draw = random.Random(18)
    for _ in range(500):
        value = "".join(draw.choices("ab #'\"\\$=-%{}é\u00a0\t", k=draw.randint(1, 8)))
        line = f"#SBATCH --comment={shlex.quote(value)} # don't"
        assert read_directives(line).options == {"comment": value}
