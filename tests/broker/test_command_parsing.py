import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.command_parsing import command_kind, inner_command

WRAPPERS = [
    "python",
    "/opt/venv/bin/python3.11 -u -X dev -W ignore",
    "uv run",
    "uv run --frozen --with numpy python",
    "uv --project ml run --no-sync python",
    "poetry run python",
    "pixi run -e cuda python",
    "conda run --no-capture-output -n ml python",
    "micromamba run -p /envs/ml python",
    "env -u DISPLAY A=1 B=2 python",
    "OMP_NUM_THREADS=4 python",
    "nice -n 10 timeout 2h stdbuf -oL python",
    "taskset -c 0-3 python",
    "torchrun --standalone --nproc_per_node 4",
    "torchrun --nproc-per-node=4 --some-new-switch",
    "python -m torch.distributed.launch --nproc_per_node 2 --use_env",
    "accelerate launch --multi_gpu --config_file a.yaml",
    "deepspeed --num_gpus 2",
    "mpirun -np 4 python",
    "apptainer exec --nv image.sif python",
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_launchers_are_seen_through(wrapper):
    line = f"{wrapper} src/train.py --lr 0.1"
    for cmd in (shlex.split(line), ["bash", "-lc", line]):
        assert command_kind(cmd) == "train.py"
        assert inner_command(cmd) == ("src/train.py", "--lr", "0.1")


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("python -m pkg.train --x", "pkg.train"),
        ("torchrun --nnodes 1 -m pkg.train", "pkg.train"),
        ("python -c 'print(1)'", "python"),
        ("uv sync", "uv"),
        ("bash run.sh 3", "run.sh"),
        ("./run.sh", "run.sh"),
        ("Rscript --vanilla fit.R", "fit.R"),
        ("bash", "bash"),
        ("bash -euo pipefail -c 'cd x && . env/bin/activate; python a.py 2>&1 | tee log'", "a.py"),
        ("sh -c 'export A=1\n# then train\nB=2\nconda activate ml\npython a.py'", "a.py"),
        ("sh -c 'for s in 1 2; do python a.py $s; done'", "a.py"),
        ("sh -c 'sleep 5; python a.py'", "a.py"),
        ("sh -c 'echo hi; sleep 5; echo bye'", "sleep"),
        ("sh -c 'echo hi'", "echo"),
        ('sh -c "python a.py it\'s"', "a.py"),
        ("sh -c ''", "sh"),
        ("", ""),
    ],
)
def test_kind(line, kind):
    assert command_kind(shlex.split(line)) == kind


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["sh", "-c", "uv", "run", "python", "-m", "", "--"]) | st.text()))
def test_any_command_has_a_short_kind(cmd):
    assert len(command_kind(cmd)) <= 60
