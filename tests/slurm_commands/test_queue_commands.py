"""squeue, sacct, sinfo, scancel and scontrol, against a broker whose agents the test scripts."""

import getpass
import os
import signal

import pytest

from gpudeck import GpudeckError, JobRequest
from gpudeck_slurm import hostlist, selection
from gpudeck_slurm.dependencies import dependency_fields
from gpudeck_slurm.main import run
from tests.support.waiting import until


class Terminal:
    """Runs the commands in this process as ana."""

    def __init__(self, broker, capsys, monkeypatch):
        token = broker.client.create_token("ana").secret
        monkeypatch.setenv("GPUDECK_URL", broker.url)
        monkeypatch.setenv("GPUDECK_TOKEN", token)
        self.client, self._capsys = broker.client_with(token), capsys

    def submit(self, client=None, **fields):
        request = JobRequest(**{"cmd": ["/opt/train.sh"], "force": True} | fields)
        if request.count:
            return (client or self.client).submit_array(request).array_id
        return (client or self.client).submit(request).id

    def ok(self, command, *words):
        code = run(command, [str(word) for word in words])
        out, err = self._capsys.readouterr()
        assert code == 0, err
        return out.splitlines()

    def fails(self, command, *words):
        assert run(command, [str(word) for word in words]) == 1
        error = self._capsys.readouterr().err
        assert error.startswith(f"{command}: error: ")
        return error


@pytest.fixture
def ana(broker, capsys, monkeypatch):
    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield Terminal(broker, capsys, monkeypatch)
    signal.signal(signal.SIGTERM, on_sigterm)


def test_squeue_gives_each_wait_its_reason_and_joins_waiting_members(broker, ana, monkeypatch):
    monkeypatch.setattr(selection, "JOBS_PER_PAGE", 4)
    agent = broker.agent("gpu1", [24], tags=["big"])
    first = ana.submit(gpus=1, name="a long name\x1b[2J", requires={"needs": ["big"]})
    ana.submit(gpus=1)
    ana.submit(depends_on=[first])
    ana.submit(not_before="2h")
    broker.client.hold(ana.submit(gpus=1))
    array = ana.submit(count=5, max_parallel=1)
    agent.running(array)
    ana.ok("scancel", f"{array}_3")
    assert ana.ok("squeue", "-h", "-o", "%i %P %t %R", "--sort=i") == [
        "1 big R gpu1",
        "2 all PD (Resources)",
        "3 all PD (Dependency)",
        "4 all PD (BeginTime)",
        "5 all PD (JobHeldAdmin)",
        "6_0 all R gpu1",
        "6_[1-2,4%1] all PD (JobArrayTaskLimit)",
    ]
    assert ana.ok("squeue", "-hr", "-j6", "-tall", "-o%i=%A", "-S-i")[:2] == ["6_4=10", "6_3=9"]
    assert ana.ok("squeue", "-h", "-j", first, "-O", "name:|") == ["a long name\\x1b[2J|"]
    assert ana.ok("squeue", "-h", "-q", "normal", "-tR", "-o", "%i %q") == [
        "6_0 normal",
        "1 normal",
    ]
    monkeypatch.setenv("SQUEUE_FORMAT", "%.3i")
    assert ana.ok("squeue", "-w", "gpu[1-2]", "-p", "big") == ["JOB", "  1"]


def test_what_is_read_from_the_brokers_phrases_is_still_found(broker, ana):
    broker.configure("[projects.small]\nmax_gpus = 1\n")
    agent = broker.agent("gpu1", [24, 24])
    running, capped = (ana.submit(gpus=1, project="small") for _ in range(2))
    agent.running(running)
    assert ana.ok("squeue", "-h", "-j", capped, "-o", "%r") == ["AssocGrpGRES"]
    admin = broker.client_as(getpass.getuser(), "admin")
    admin.cancel(capped)
    admin.cancel(running, reason="wrong data: see the wiki.")
    until(lambda: admin.job(running).state.is_final)
    for job in (capped, running):
        assert ana.ok("sacct", "-XnP", "-j", job, "-o", "state") == [f"CANCELLED by {os.getuid()}"]


def test_a_dependency_takes_the_ids_that_other_commands_take(broker, ana):
    array = ana.submit(count=4, hold=True)
    text = f"AfterOK:{array}_[0,2-3],afterany:{array}_*:{array + 1}"
    assert dependency_fields(ana.client, text, "train") == {
        "depends_on": [1, 3, 4],
        "after_end": ["A1", 2],
    }
    for word, named in [("9", "no job 9"), ("1_7", "no job 1_7"), ("1.batch", "not a job id")]:
        with pytest.raises(GpudeckError, match=named):
            dependency_fields(ana.client, f"afterok:{word}", "train")


def test_sacct_names_each_kind_of_end(broker, ana):
    agent = broker.agent()
    ends = {
        "COMPLETED|0:0": {},
        "FAILED|3:0": {"exit_code": 3},
        "FAILED|137:0": {"exit_code": 137},
        "FAILED|0:9": {"exit_code": 137, "reason": "signal"},
        "TIMEOUT|0:0": {"exit_code": 143, "reason": "wall_timeout"},
        "OUT_OF_MEMORY|0:125": {"exit_code": 137, "reason": "out_of_memory"},
        "NODE_FAIL|0:0": {"exit_code": None, "reason": "host_rebooted"},
    }
    for end in ends.values():
        agent.finish(ana.submit(), **end)
    ana.submit(broker.client_as("bo"), hold=True)
    assert ana.ok("sacct", "-nP", "-o", "state,exitcode", "-S", "now-1hour") == list(ends)
    assert ana.ok("sacct", "-nP", "-a", "-s", "pd,to", "-o", "user") == ["ana", "bo"]
    assert ana.ok("sacct", "-n", "-S", "now+1hour") == ana.ok("sacct", "-nE", "2020-01-01") == []
    assert ana.ok("sacct", "-n", "-S", "01/02/68") == ana.ok("sacct", "-nE", "010220-18:00") == []
    assert broker.client.jobs(ended_since="1h").total == len(ends)
    assert broker.client.jobs(ended_since="2999-01-01").total == 0


def test_sacct_has_a_line_for_the_script_with_its_peak_memory(broker, ana):
    agent = broker.agent(features=["slurm"])
    agent.finish(ana.submit(slurm={}, cwd="/tmp"), peak_ram_gb=1.5)
    fields = "--format=JobID,MaxRSS"
    assert ana.ok("sacct", "-nP", "-j1", fields) == ["1|", "1.batch|1572864K"]
    titles = ana.ok("sacct", "-P", "-o", "ALL")[0].split("|")
    assert sorted(titles) == ana.ok("sacct", "--helpformat")
    assert ana.ok("sacct", "-nP", "-j1.batch", fields, "--units=G") == ["1.batch|1.50G"]


def test_scancel_reaches_only_what_it_names(broker, ana):
    bo = broker.client_as("bo")
    jobs = [ana.submit(client, hold=True, name="x") for client in (None, bo, broker.client)]
    other = ana.submit(hold=True, name="y")

    def live():
        return sorted(job.id for job in broker.client.jobs(states=["queued"]).jobs)

    assert "No job identification" in ana.fails("scancel")
    for option in ("--name", "--user", "--partition", "--state", "--nodelist"):
        ana.ok("scancel", option, "")
    assert "job step" in ana.fails("scancel", "1.0")
    assert "permission denied" in ana.fails("scancel", jobs[1])
    ana.ok("scancel", 999)
    assert live() == [*jobs, other]
    ana.ok("scancel", "--name=x")
    assert live() == [*jobs[1:], other]
    ana.ok("scancel", "-u", getpass.getuser())
    assert live() == jobs[1:]


def test_scancel_signals_and_scontrol_changes(broker, ana, monkeypatch):
    agent = broker.agent()
    array, held = ana.submit(count=2, max_wall_s=600), ana.submit(hold=True)
    agent.running(array + 1)
    ana.ok("scancel", f"{array}_1", "--signal", "SIGUSR2")
    assert [name for _, name in agent.signals.values()] == ["USR2"]
    assert "not running" in ana.fails("scancel", "-s", "USR1", held)
    ana.ok("scontrol", "update", f"JobId={array}_1", "TimeLimit=+1-0", "JobName=late")
    shown = ana.ok("scontrol", "-o", "show", "job", array + 1)[0].split()
    assert {"TimeLimit=1-00:10:00", "JobName=late", "ArrayTaskId=1"} <= set(shown)
    ana.ok("scontrol", "update", "job", held, "TimeLimit=5")
    assert ana.client.job(held).max_wall_s == 300
    assert "still in the queue" in ana.fails("scontrol", "requeue", held)
    for name in ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID"):
        monkeypatch.setenv(name, str(array))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    ana.ok("scontrol", "requeue", array)
    until(lambda: ana.client.job(array).attempt == 1)
    agent.running(array)
    states = ana.ok("sacct", "-nPD", "-j", array, "-o", "jobid,state")
    assert states == ["1_0|REQUEUED", "1_0|RUNNING", "1_1|RUNNING"]


def test_sinfo_shows_tags_as_partitions(broker, ana):
    assert ana.ok("sinfo", "-h", "-o", "%P %D") == ["all* 0"]
    agents = [broker.agent(f"gpu{n}", [24], tags=["big"] if n > 2 else []) for n in (10, 1, 2, 3)]
    broker.client.drain("gpu3", reason="new fans")
    agents[0].running(ana.submit(gpus=1, host_pin="gpu10"))
    assert ana.ok("sinfo") == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "all*         up   infinite      2   idle gpu[1-2]",
        "all*         up   infinite      1  drain gpu3",
        "all*         up   infinite      1    mix gpu10",
        "big          up   infinite      1  drain gpu3",
        "big          up   infinite      1    mix gpu10",
    ]
    assert ana.ok("sinfo", "-h", "-o", "%F %C") == ["1/2/1/4 1/191/64/256"]
    assert ana.ok("sinfo", "-hR", "-o", "%N %E") == ["gpu3 new fans"]
    used = ana.ok("sinfo", "-hN", "-p", "big", "-O", "gresused:")
    assert [(line[:4], line[-2:]) for line in used] == [("gpu:", ":0"), ("gpu:", ":1")]
    assert "   Nodes=gpu[3,10]" in ana.ok("scontrol", "show", "partition", "big")


def test_the_other_forms_and_what_clients_probe(broker, ana):
    broker.agent("gpu1", [24])
    broker.configure("[projects.vision]\n")
    job = ana.submit(not_before="2h", project="vision")
    assert "(BeginTime)" in ana.ok("squeue", "--start", "--me")[1]
    ana.ok("scontrol", "hold", job)
    assert ana.ok("squeue", "-hO", "reason:") == ["JobHeldUser"]
    assert ana.ok("sinfo", "-hs") == ["all*         up   infinite          0/1/0/1 gpu1"]
    assert ana.ok("sinfo", "-Nl")[2].split()[:5] == ["gpu1", "1", "all*", "idle", "64"]
    assert "   CfgTRES=cpu=64,mem=256G,gres/gpu=1" in ana.ok("scontrol", "show", "node", "gpu1")
    assert "MinJobAge               = 300 sec" in ana.ok("scontrol", "show", "config")
    assert ana.ok("scontrol", "ping")[0].endswith("is UP")
    assert ana.ok("sacctmgr", "-nP", "list", "account") == ["vision"]


def test_another_persons_private_job_is_listed_without_its_command(broker, ana):
    broker.configure("[broker]\nprivate_jobs = true\n")
    ana.submit(broker.client_as("bo"), cmd=["secret"], cwd="/secret", hold=True)
    lines = [
        *ana.ok("squeue", "-o%all"),
        *ana.ok("scontrol", "show", "job"),
        *ana.ok("sacct", "-a"),
    ]
    assert "bo" in lines[1]
    assert "secret" not in "".join(lines)


def test_bad_input_is_named(ana):
    for words, named in [
        (["squeue", "--steps"], "--steps"),
        (["squeue", "-j", "abc"], "Invalid job id: abc"),
        (["squeue", "-j", "9"], "Invalid job id specified"),
        (["squeue", "-t", "nope"], "nope"),
        (["squeue", "-o", "%i %"], "format"),
        (["squeue", "-M", "other"], "other"),
        (["sacct", "-o", "JobID,Joules"], "Joules"),
        (["sacct", "-S", "soon"], "soon"),
        (["sacct", "-nu", "ana", "|", "tail", "-1"], "-1"),
        (["scancel", "1_[0-999999999]"], "largest index"),
        (["scancel", "-s", "FOO", "1"], "FOO"),
        (["scontrol", "suspend", "1"], "suspend"),
        (["scontrol", "update", "JobId=1", "NumNodes=2"], "numnodes"),
        (["scontrol", "show", "hostnames", "a[1-99999999999]"], "more than"),
        (["scontrol", "show", "hostnames", "a[1"], "Invalid hostlist"),
    ]:
        assert named in ana.fails(*words)


@pytest.mark.parametrize(
    "text", ["a", "gpu[08-11,20],head", "a[2,1,3-4],b7", "n[9-10],10.0.0.[1-2]"]
)
def test_a_host_list_is_written_as_it_was_read(text):
    assert hostlist.compress(hostlist.expand(text)) == text
