"""What can be told without an engine: the choice of a runtime, and how cards are asked for."""

from threading import Event

import pytest

from gpudeck.errors import GpudeckError
from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardReading
from gpudeck_agent.executors.base import StartFailed
from gpudeck_agent.executors.container_runtimes import Docker
from gpudeck_agent.executors.containers import HostContainers
from gpudeck_agent.owners import AGENT_ITSELF
from gpudeck_agent.settings import ContainerSettings
from gpudeck_agent.supervisor.privileges import Account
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


def wrapped(containers, tmp_path, image="pytorch/pytorch", cwd=None, cards=(), **options):
    attempt = AttemptFixture(tmp_path, ["python"], image=image, **options)
    attempt.assignment.cwd = cwd
    containers.prepare(attempt.assignment, Event(), cards)
    return containers.wrap(attempt.assignment, attempt.plan, cards)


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


NO_CDI = 'case "$*" in *nvidia.com*) echo "Error: unresolvable CDI devices" >&2; exit 126 ;; esac'


def test_a_runtime_that_cannot_pass_on_cards_gives_way_for_gpu_jobs_alone(install, tmp_path):
    containers = install(podman=f'echo "$1" >> {tmp_path}/calls; {NO_CDI}', docker="echo true")
    for image in ("first", "second"):
        assert wrapped(containers, tmp_path, image, claim=TWO_CARDS).cmd[0] == f"{tmp_path}/docker"
    assert (tmp_path / "calls").read_text().split() == ["info", "run", "run"]
    assert wrapped(containers, tmp_path, "first").cmd[0] == f"{tmp_path}/podman"
    assert containers.notes()[-1] == (
        "podman cannot give a container its GPUs: Error: unresolvable CDI devices."
    )


def test_with_no_runtime_that_passes_on_cards_another_host_is_tried(install, tmp_path):
    with pytest.raises(StartFailed, match="podman cannot give a container its GPUs") as failure:
        wrapped(install(podman=NO_CDI), tmp_path, claim=TWO_CARDS)
    assert failure.value.reason == "program_missing"


def test_a_bad_image_is_not_put_down_to_the_cards(install, tmp_path):
    podman = '[ "$1" = info ] || { echo "manifest unknown" >&2; exit 125; }'
    containers = install(podman=podman, docker="echo true")
    with pytest.raises(StartFailed, match=r"podman cannot run /bin/sh .* manifest unknown"):
        wrapped(containers, tmp_path, claim=TWO_CARDS)
    assert "its GPUs" not in str(containers.notes())


def test_docker_names_the_user_whom_the_image_may_lack_and_keeps_the_groups(install, tmp_path):
    install(docker="echo true")
    account = Account("ana", 1234, 100, [100, 44, 109], "/home/ana", "/bin/sh")
    docker = Docker("docker", f"{tmp_path}/docker", [], AgentOf(account))
    docker.check()
    attempt = AttemptFixture(tmp_path, ["python"], image="pytorch")
    plan = docker.wrap(attempt.assignment, "pytorch", attempt.plan, [])
    wanted = {"--user=1234:100", "--group-add=44", "--group-add=109", "--env=USER", "--env=LOGNAME"}
    assert wanted <= set(plan.cmd)
    assert (plan.env["USER"], plan.env["LOGNAME"]) == ("ana", "ana")


class AgentOf:
    """An owner whose commands run as the test's own user."""

    def __init__(self, account):
        self.account, self.popen = account, AGENT_ITSELF.popen


@pytest.mark.parametrize("runtime", ["podman", "docker", "apptainer"])
def test_amd_cards_go_to_a_container_by_their_device_files(install, tmp_path, runtime):
    cards = [
        CardReading(
            uuid=f"AMD-{n}",
            index=n,
            model="",
            vendor="amd",
            device_files=[f"/dev/dri/renderD13{n}"],
        )
        for n in range(3)
    ]
    claim = Claim(gpus=1, cards=["AMD-2"], gpu_indices=[2])
    env = {"ROCR_VISIBLE_DEVICES": "2"}
    plan = wrapped(install(**{runtime: ""}), tmp_path, cards=cards, claim=claim, env=env)
    if runtime == "apptainer":
        assert "--rocm" in plan.cmd
        assert plan.env["APPTAINERENV_ROCR_VISIBLE_DEVICES"] == "2"
    else:
        devices = [word for word in plan.cmd if word.startswith(("--device", "--gpus"))]
        assert devices == ["--device=/dev/kfd", "--device=/dev/dri/renderD132"]
        assert plan.env["ROCR_VISIBLE_DEVICES"] == "0"
