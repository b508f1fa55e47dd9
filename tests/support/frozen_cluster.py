"""A cluster frozen at one moment, for snapshots of the cockpit that never change."""

import asyncio
from datetime import UTC, datetime, timedelta

from gpudeck.models.access import Caller
from gpudeck.models.job import ArrayStatus, JobPage, LogChunk, Outlook
from gpudeck.models.state import State
from gpudeck.models.stream import JobRow, Outlooks, Update
from gpudeck.models.worker import Gpu, Outsider, Worker

NOW = datetime(2031, 5, 6, 14, 30, tzinfo=UTC)
LOG = (
    b"Loading 1,281,167 images from /data/imagenet\n"
    b"\x1b[33mWARNING\x1b[0m 3 files are unreadable and are skipped\n"
    + b"".join(b"epoch %d/90  loss %.3f\n" % (n, 6 / n**0.5) for n in range(1, 38))
    + b" 12%|#    | 600/5005\r 41%|##   | 2052/5005"
)


def ago(minutes):
    return NOW - timedelta(minutes=minutes)


def row(id, command="true", state="queued", owner="ana", **fields):
    fields = {"priority": 0, "submitted_at": ago(300), **fields}
    gpu_count = fields.get("gpus", 1 if "vram_gb" in fields else 0)
    fields |= {"gpu_count": gpu_count, "whole_gpus": "gpus" in fields}
    return JobRow(id=id, cmd=command.split(), state=state, owner=owner, **fields)


def card(index, total_gb=80, model="NVIDIA A100-SXM4-80GB", utilization=0, **fields):
    taken = sum(fields.get(part, 0) for part in ("used_gb", "reserved_gb", "outside_gb"))
    availability = "in_use" if taken else "free"
    return Gpu(
        index=index,
        uuid=f"GPU-{index}",
        model=model,
        total_gb=total_gb,
        free_gb=total_gb - taken,
        availability=availability,
        whole=availability == "free",
        utilization=utilization,
        recent_utilization=[utilization * (6 + n * 7 % 5) / 10 for n in range(30)],
        temperature_c=34 + utilization * 0.4,
        power_w=55 + utilization * 3,
        **fields,
    )


def worker(host, gpus=(), state="online", **fields):
    facts = {"version": "1", "arch": "x86_64", "os": "linux", "cpus": 64, "idle_cpus": 52}
    facts |= {"ram_gb": 512, "free_ram_gb": 400, "ram_used_gb": 96, "cpu_percent": 23}
    if state != "online":
        gpus = [gpu.model_copy(update={"availability": "offline", "whole": False}) for gpu in gpus]
    return Worker(host=host, gpus=list(gpus), state=state, free_vram_gb=0, **facts | fields)


def update(seq=0, **fields):
    return Update(seq=seq, now=NOW, caller=Caller(name="ana", role="admin"), **fields)


def _jobs():
    def ran(host, cards, since, until=None):
        ended = {"finished_at": ago(until)} if until else {}
        return {"worker": host, "gpu_indices": cards, "started_at": ago(since), **ended}

    sweep = {"array_id": 20, "array_size": 6, "vram_gb": 7, "owner": "chen"}
    states = ["completed", "failed", "running", "running", "queued", "queued"]
    runs = [ran("borg", [0], 50, 30), ran("borg", [0], 50, 48), *[ran("borg", [0], 12)] * 2, {}, {}]
    oom = {"exit_code": 1, "termination_detail": "CUDA ran out of memory."}
    return [
        row(11, "python prepare.py", "completed", exit_code=0, **ran("borg", [], 290, 250)),
        row(
            12,
            "python train.py --batch 512",
            "failed",
            gpus=1,
            **ran("atlas", [3], 240, 237),
            **oom,
        ),
        row(
            14, "torchrun train.py", "running", name="resnet50", gpus=2, **ran("atlas", [0, 1], 95)
        ),
        row(15, "jupyter lab", "running", "bo", gpus=1, **ran("atlas", [2], 200)),
        row(17, "torchrun finetune.py --model 70b", owner="bo", gpus=4, priority=5),
        row(18, "python evaluate.py --split test", vram_gb=16),
        row(19, "python export.py", held=True),
        *(
            row(20 + n, f"python tune.py --lr=0.{n + 1}", state, array_index=n, **sweep | runs[n])
            for n, state in enumerate(states)
        ),
    ]


def _workers():
    small = {"total_gb": 24, "model": "NVIDIA GeForce RTX 4090"}
    outsider = Outsider(pid=4242, user="dana", name="blender", vram_gb=15)
    training = {"used_gb": 61, "reserved_gb": 19, "utilization": 97, "job_ids": [14]}
    atlas = [card(0, **training), card(1, **training)]
    atlas += [card(2, used_gb=4, reserved_gb=76, job_ids=[15], idle_s=2400), card(3)]
    borg = [card(0, used_gb=11, reserved_gb=3, utilization=74, job_ids=[22, 23], **small)]
    borg.append(card(1, outside_gb=15, outsiders=[outsider], utilization=55, **small))
    lost = [card(0, **small), card(1, lost="fell off the bus", **small)]
    return [
        worker("atlas", atlas, tags=["nvlink"]),
        worker("borg", borg, cpus=16, idle_cpus=14, ram_gb=64, ram_used_gb=21),
        worker("cray", lost, "stale", last_heartbeat=ago(2)),
    ]


_STATE_COUNTS = {"completed": 1, "failed": 1, "running": 2, "queued": 2}
_ARRAY = ArrayStatus(array_id=20, count=6, states=_STATE_COUNTS, eta_finish_p50_s=1680)
_OUTLOOKS = {
    14: Outlook(progress=0.42, eta_finish_p50_s=7860),
    15: Outlook(warning="Its card has been idle for 40m."),
    17: Outlook(
        wait_reason="needs 4 whole cards; atlas has 1 free",
        eta_start_p50_s=7860,
        eta_finish_p50_s=40_000,
    ),
    18: Outlook(wait_reason="waits for job 14", eta_start_p50_s=7860, eta_finish_p50_s=8400),
    19: Outlook(wait_reason="held"),
}


class FrozenClient:
    """Answers the cockpit in place of a client, always with the same jobs, workers and log."""

    url = "http://queue.lab:8787"

    def __init__(self, workers=None):
        self._workers = workers or _workers()

    async def updates(self):
        yield update(jobs=_jobs(), workers=self._workers, arrays=[_ARRAY])
        await asyncio.Event().wait()

    async def outlooks(self, job_ids, array_ids):
        return Outlooks(jobs=_OUTLOOKS, arrays={20: _ARRAY}, drains_in_s=40_000)

    async def jobs(self, states, **filters):
        return JobPage(jobs=[], total=2 if len(states) == 1 else 0)

    async def read_log(self, job_id, offset, wait_s, **options):
        if wait_s:
            await asyncio.Event().wait()
        sizes = {"offset": 0, "size": len(LOG), "attempt": 0, "latest_attempt": 0}
        return LogChunk(data=LOG, complete=False, state=State.RUNNING, **sizes)
