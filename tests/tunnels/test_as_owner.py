"""Under a root agent with --run-as-owner, a tunnel has its owner's rights and no others."""

import socket

import httpx
import pytest

from tests.support.cli import COMMAND
from tests.support.lab import lab  # noqa: F401
from tests.support.services import free_port
from tests.support.systemd_host import systemd_host  # noqa: F401
from tests.support.terminal import UserTerminal
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_exec_ssh_and_the_terminal_are_the_owners(lab):  # noqa: F811
    ana, bo = lab.ana, lab.bo
    job_id, cgroup = ana.start("tail -1 /proc/self/cgroup; exec sh", "--gpus", 1, "--tty")
    script = f"id -un; tail -1 /proc/self/cgroup; ls {bo.home}"
    for way in (["exec", job_id, "--", "sh", "-c"], ["ssh", job_id, "--"]):
        ran = ana.run_in_subprocess(*way, script)
        assert ran.out.split() == ["ana", cgroup.strip()], ran
        assert "Permission denied" in ran.err
    assert "belongs to ana" in bo.run_in_subprocess("exec", job_id, "--", "true").err
    with UserTerminal([*COMMAND, "attach", job_id], ana.env) as shell:
        shell.wait_for("$")
        shell.enter("echo $(id -un)@$(stat -c %U $(tty)) >/dev/tty", "ana@ana")
        shell.type("exit 3\r")
        assert shell.exit_code() == 3


def test_forward_reaches_a_jobs_port_as_the_owner_and_only_for_them(lab):  # noqa: F811
    lab.write("ana", "/home/ana/page.txt", "hers")
    job_id, _ = lab.ana.start("exec python3 -u -m http.server --bind 127.0.0.1 0", "--gpus", 1)
    [port] = until(lambda: lab.client.job(job_id).tasks[0].ports)
    local = free_port()
    assert "belongs to ana" in lab.bo.run_in_subprocess("forward", job_id, f"{local}:{port}").err
    with UserTerminal([*COMMAND, "forward", job_id, f"{local}:{port}"], lab.ana.env) as forward:
        forward.wait_for(f"http://127.0.0.1:{local}")
        assert httpx.get(f"http://127.0.0.1:{local}/page.txt", trust_env=False).text == "hers"
        with socket.create_connection(("127.0.0.1", local)):
            until(lambda: accounts_connected_to(port) == {lab.uids["ana"]})
    lab.client.cancel(job_id)


def accounts_connected_to(port):
    """Return the uids of the sockets that have an open connection to a port of the loopback."""
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    return {int(row[7]) for row in rows if row[2:4] == [f"0100007F:{port:04X}", "01"]}
