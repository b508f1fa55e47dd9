"""`gpudeck slurm-commands`, and the rule for partitions."""

import os
import subprocess
import sys

import pytest

from gpudeck import GpudeckError
from gpudeck_agent.executors.slurm.commands import SlurmError, run_command
from gpudeck_slurm.main import COMMANDS
from gpudeck_slurm.partitions import choose_partition
from tests.support.cli import Cli


def test_the_commands_run_from_any_folder_and_can_be_written_again(tmp_path):
    folder = tmp_path / "ana's bin"
    Cli({}).ok("slurm-commands", folder)
    export = Cli({}).ok("slurm-commands", folder).out
    assert sorted(os.listdir(folder)) == sorted(COMMANDS)
    (tmp_path / "getopt.py").write_text("raise SystemExit('a module of the job was imported')")
    line = f"{export}PYTHONPATH=. scontrol show hostnames 'a[1-2]'"
    assert subprocess.check_output(["sh", "-c", line], cwd=tmp_path) == b"a1\na2\n"


def test_another_program_is_never_replaced(tmp_path):
    (tmp_path / "srun").write_text("Slurm's own")
    assert "srun exists" in Cli({}).fails("slurm-commands", tmp_path)
    assert os.listdir(tmp_path) == ["srun"]


def test_the_slurm_executor_passes_over_them_and_links_to_them(tmp_path, monkeypatch):
    ours, links, real = (tmp_path / name for name in ("ours", "links", "real"))
    Cli({}).ok("slurm-commands", ours)
    links.mkdir()
    (links / "squeue").symlink_to(ours / "squeue")
    real.mkdir()
    monkeypatch.setenv("PATH", f"{ours}:{links}:{real}")
    with pytest.raises(SlurmError, match="squeue cannot be run"):
        run_command(["squeue"])
    (real / "squeue").write_text("#!/bin/sh\necho real\n")
    (real / "squeue").chmod(0o755)
    assert run_command(["squeue"]) == ("real\n", "")


def test_a_partition_is_a_tag():
    assert choose_partition(None, ["big"]) == choose_partition("all", []) == ("all", [], None)
    assert choose_partition("big", ["big"]) == ("big", ["big"], None)
    assert "only big" in choose_partition("gone,big,all", ["big"]).note
    assert "stands for all hosts" in choose_partition("gpu", []).note
    with pytest.raises(GpudeckError, match=r"specified: bug \(did you mean 'big'"):
        choose_partition("bug", ["big"])


def test_a_full_disk_is_an_error_and_not_a_traceback():
    command = [sys.executable, "-m", "gpudeck_slurm", "sbatch", "--version"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "sbatch: error: Input or output: No space left on device\n"
