"""The cgroup tree and systemd-run are stand-ins: this shows the choice, not the kernel's work."""

from pathlib import Path

import pytest

from gpudeck_agent.executors.memory_limits import MemoryLimits
from gpudeck_agent.supervisor.plan import Plan

PLAN = Plan("folder", ["true"], "/", {}, 100)


@pytest.fixture
def own(tmp_path):
    """This process's place in an empty tree at tmp_path/cg."""
    place = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    (folder := Path(f"{tmp_path}/cg{place}")).mkdir(parents=True)
    return folder


def limits(tmp_path, systemd_run="exit 1"):
    (tmp_path / "systemd-run").write_text(f"#!/bin/sh\n{systemd_run}")
    (tmp_path / "systemd-run").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_RUNTIME_DIR": str(tmp_path)}
    return MemoryLimits(environ, f"{tmp_path}/cg")


def old_systemd(limit_file):
    return f"""for word; do shift; case $word in
        --expand*) exit 1;; MemoryMax=*) echo ${{word#*=}} > {limit_file};; --) exec "$@";;
    esac; done"""


def test_a_scope_is_used_where_its_limit_can_be_read_back(tmp_path, own):
    found = limits(tmp_path, old_systemd(own / "memory.max"))
    launcher = found.apply(PLAN, "1.0.a", 2**30).launcher
    assert "MemoryMax=1073741824" in launcher
    assert not any("expand" in word for word in launcher)
    assert found.notes() == []


def test_a_scope_that_only_accepts_the_limit_is_not_believed(tmp_path, own):
    found = limits(tmp_path, old_systemd(tmp_path / "nowhere"))
    assert found.apply(PLAN, "1.0.a", 2**30) == PLAN
    assert "not enforced" in found.notes()[0]


@pytest.mark.parametrize(("controllers", "is_used"), [("cpu memory", True), ("cpu pids", False)])
def test_a_cgroup_is_used_where_it_delegates_memory(tmp_path, own, controllers, is_used):
    (own / "cgroup.subtree_control").write_text(controllers)
    plan = limits(tmp_path).apply(PLAN, "1.0.a", 5)
    assert plan == (PLAN.replace(cgroup=f"{own}/gpudeck-1.0.a", ram_bytes=5) if is_used else PLAN)
