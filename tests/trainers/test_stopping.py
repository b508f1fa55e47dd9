"""A real trainer saves when it is stopped, however it was started."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from gpudeck import JobRequest
from tests.support.containers import podman
from tests.support.waiting import until

__all__ = ["podman"]

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
TRAINER = str(SCRIPTS / "saving_trainer.py")


class Runs:
    """Submits jobs that run in one folder, and checks what their ranks have written there."""

    def __init__(self, client, folder, trainers):
        self.client, self.folder = client, folder
        self._env = {"PATH": f"{trainers}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}

    def start(self, *cmd, ranks=1, **fields):
        fields = {"cwd": str(self.folder), "env": self._env, "checkpoint_grace_s": 120} | fields
        self.id, self._ranks = self.client.submit(JobRequest(cmd=cmd, **fields)).id, ranks

        def is_ready():
            assert not self.client.job(self.id).state.is_final, self.log()
            return len(list(self.folder.glob("ready.*"))) == ranks

        until(is_ready, 90)

    def log(self):
        return self.client.read_log(self.id).data.decode()

    def cancel(self):
        self.client.cancel(self.id)
        assert self.check_saved().state == "cancelled"

    def check_saved(self):
        """Each rank has saved, and has had one SIGTERM."""
        job = self.client.wait(self.id, timeout_s=100)
        counts = [path.read_text() for path in self.folder.glob("saved.*")]
        assert counts == ["1"] * self._ranks, self.log()
        return job


@pytest.fixture
def short_tmp():
    """DataLoader workers put sockets in TMPDIR, and pytest's folder has too long a path."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield f"tmp_dir = {folder!r}"


@pytest.fixture
def runs(short_tmp, broker, join, trainers, tmp_path):
    join("--simulate-gpus", "24G", config=short_tmp)
    (folder := tmp_path / "run").mkdir()
    return Runs(broker.client, folder, trainers)


def test_a_preempted_trainer_keeps_its_data_loader_workers(runs):
    runs.start("python", TRAINER, gpus=1, preemptible=True, requeue=False)
    runs.client.submit(JobRequest(cmd=["true"], gpus=1, priority_delta=10))
    assert runs.check_saved().state == "preempted"


@pytest.mark.parametrize("workers", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_are_kept_too(runs, workers):
    runs.start("python", TRAINER, "--workers", workers)
    runs.cancel()


def test_a_script_at_its_time_limit_keeps_its_pipeline_and_goes_no_further(runs):
    submitted_at = time.monotonic()
    runs.start("bash", "-c", f"python {TRAINER} | tee copy; touch next")
    runs.client.edit(runs.id, max_wall_s=time.monotonic() - submitted_at + 1)
    assert runs.check_saved().termination_reason == "wall_timeout"
    assert "saving" in (runs.folder / "copy").read_text()
    assert not (runs.folder / "next").exists()


def test_uv_run(runs, trainers):
    runs.start(
        "uv", "run", "--offline", "--no-project", "--no-cache", f"{trainers}/python", TRAINER
    )
    runs.cancel()


def test_conda_run_also_prints_the_output_that_it_held_back(runs, trainers, conda):
    runs.start(f"{conda}/conda", "run", "-p", str(conda.parent), f"{trainers}/python", TRAINER)
    runs.cancel()
    assert "saving" in runs.log()


def test_torchrun_waits_beyond_its_own_30_seconds(runs):
    runs.start("torchrun", "--nproc-per-node", "2", TRAINER, "--save-s", "32", ranks=2)
    runs.cancel()


@pytest.mark.parametrize(("ranks", "mode"), [(1, "--cpu"), (2, "--multi_gpu")])
def test_accelerate(runs, ranks, mode):
    runs.start("accelerate", "launch", mode, f"--num_processes={ranks}", TRAINER, ranks=ranks)
    runs.cancel()


def test_mp_spawn(runs):
    runs.start("python", TRAINER, "--spawn", ranks=2)
    runs.cancel()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(runs, strategy):
    runs.start("python", str(SCRIPTS / "saving_lightning.py"), strategy, ranks=2)
    runs.cancel()
    assert list(runs.folder.glob("checkpoints/*.ckpt"))


def test_torchrun_in_a_container(short_tmp, fleet, podman, trainers, tmp_path):
    """The image is BusyBox, so it borrows Python and its libraries from the host."""
    venv = trainers.resolve().parent
    python = (venv / "bin/python").resolve().parents[1]
    borrowed = {venv, python, SCRIPTS, *filter(os.path.exists, ("/lib", "/lib64", "/usr"))}
    args = [*podman.args, *(f"--volume={path}:{path}:ro" for path in set(map(str, borrowed)))]
    config = f"[agent]\n{short_tmp}\n[agent.containers]\npodman_args = {args!r}"
    fleet.start_agent("boxed", config=config, env=podman.env)
    (folder := tmp_path / "run").mkdir()
    runs = Runs(fleet.client, folder, trainers)
    torchrun = f"{venv}/bin/python -m torch.distributed.run --nproc-per-node 2"
    script = f"GLOO_SOCKET_IFNAME=lo {torchrun} {TRAINER} | tee copy; touch next"
    runs.start("sh", "-c", script, image=podman.image, ranks=2)
    runs.cancel()
    assert not (folder / "next").exists()
    until(lambda: podman.containers() == [])
