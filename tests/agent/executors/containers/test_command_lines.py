"""What can be told without an engine: the choice of a runtime, and how cards are asked for."""

from threading import Event

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Claim
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.executors.containers import HostContainers
from gpudeck_agent.settings import ContainerSettings
from tests.support.attempts import AttemptFixture
from tests.support.waiting import until

TWO_CARDS = Claim(gpus=2, cards=["GPU-aa", "GPU-bb"], gpu_indices=[2, 5])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these scripts the host's only programs."""
    monkeypatch.delenv("GPUDECK_RUNTIMES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return HostContainers(ContainerSettings())

    return install


def wrapped(containers, tmp_path, image="pytorch/pytorch", cwd=None, **options):
    attempt = AttemptFixture(tmp_path, ["python"], image=image, **options)
    attempt.assignment.cwd = cwd
    containers.prepare(attempt.assignment, Event())
    return containers.wrap(attempt.assignment, attempt.plan)


def test_a_runtime_that_does_not_work_is_named_and_the_next_is_used(install, tmp_path):
    containers = install(podman="echo 'Error: no subuid range' >&2; exit 125", docker="echo true")
    assert wrapped(containers, tmp_path).cmd[0] == f"{tmp_path}/docker"
    assert containers.runtimes() == ["docker"]
    assert containers.notes() == ["podman is installed but does not work: Error: no subuid range."]


@pytest.mark.parametrize(
    ("runtime", "option"),
    [("podman", "--device=nvidia.com/gpu=GPU-bb"), ("docker", '--gpus="device=GPU-aa,GPU-bb"')],
)
def test_a_container_has_only_its_cards_numbered_from_zero(install, tmp_path, runtime, option):
    containers = install(**{runtime: ""})
    plan = wrapped(containers, tmp_path, claim=TWO_CARDS, env={"CUDA_VISIBLE_DEVICES": "2,5"})
    assert option in plan.cmd
    assert plan.env["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "--env=NVIDIA_VISIBLE_DEVICES=void" in wrapped(containers, tmp_path).cmd


def test_apptainer_sees_every_card_so_the_job_keeps_its_numbers(install, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "2,5"}
    plan = wrapped(install(apptainer=""), tmp_path, claim=TWO_CARDS, env=env)
    assert {"--nv", "docker://pytorch/pytorch"} <= set(plan.cmd)
    assert plan.env["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == "2,5"


def test_values_stay_off_the_command_line_which_every_user_can_read(install, tmp_path):
    plan = wrapped(install(podman=""), tmp_path, env={"HF_TOKEN": "hf_secret"})
    assert "--env=HF_TOKEN" in plan.cmd
    assert "hf_secret" not in str(plan.cmd)


def test_an_image_file_needs_apptainer_and_is_resolved_from_the_jobs_folder(install, tmp_path):
    (tmp_path / "torch.sif").touch()
    with pytest.raises(StartFailed, match="needs Apptainer") as failure:
        wrapped(install(podman=""), tmp_path, "torch.sif", cwd=str(tmp_path))
    assert failure.value.reason == "program_missing"
    containers = install(apptainer="")
    assert f"{tmp_path}/torch.sif" in wrapped(containers, tmp_path, "torch.sif", str(tmp_path)).cmd
    assert "./staged.sif" in wrapped(containers, tmp_path, "staged.sif").cmd


@pytest.mark.parametrize(
    ("info", "works"),
    [("false cgroupfs v1", True), ("true systemd v2", True), ("true cgroupfs v2", False)],
)
def test_podman_is_asked_for_limits_only_where_it_has_cgroups(install, tmp_path, info, works):
    containers = install(podman=f"echo {info} [cpu memory pids]")
    cmd = wrapped(containers, tmp_path, claim=Claim(ram_gb=1)).cmd
    assert (f"--memory={2**30}" in cmd, "--pids-limit=-1" in cmd) == (works, works)
    assert containers.notes() == ([] if works else ["podman cannot enforce memory limits here."])


def test_a_sweep_gets_its_image_once(install, tmp_path):
    containers = install(podman=f'echo "$1" >> {tmp_path}/calls')
    for _ in range(3):
        wrapped(containers, tmp_path)
    assert (tmp_path / "calls").read_text().split() == ["info", "run"]


def test_a_cancel_ends_the_wait_for_an_image(install, tmp_path):
    class OncePulling(Event):
        def wait(self, timeout=None):
            return bool(until((tmp_path / "pulling").exists))

    containers = install(
        podman=f'[ "$1" = info ] || {{ : > {tmp_path}/pulling; exec /bin/sleep 999; }}'
    )
    containers.prepare(
        AttemptFixture(tmp_path, ["python"], image="large").assignment, OncePulling()
    )
    assert (tmp_path / "pulling").exists()


def test_the_variable_chooses_the_runtimes(install, monkeypatch):
    monkeypatch.setenv("GPUDECK_RUNTIMES", "")
    assert install(podman="", docker="").runtimes() == []
    monkeypatch.setenv("GPUDECK_RUNTIMES", "Docker, podman")
    assert install().runtimes() == ["docker", "podman"]
    monkeypatch.setenv("GPUDECK_RUNTIMES", "podmna")
    with pytest.raises(GpudeckError, match="did you mean 'podman'"):
        install()
