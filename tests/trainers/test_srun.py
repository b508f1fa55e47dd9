"""A Lightning script that is written for Slurm, under gpudeck's sbatch and srun on two hosts."""

import pytest

from tests.support.slurm_commands import site, site_fleet
from tests.support.waiting import until

__all__ = ["site", "site_fleet"]

pytestmark = pytest.mark.slow

SCRIPT = """#!/bin/bash
#SBATCH --job-name=lightning
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=0-01:00:00
#SBATCH --signal=SIGUSR1@90

srun {python} train.py
"""

# The first run trains until it is warned. Lightning then saves and requeues the job by itself.
TRAIN = """
import os, pathlib, sys, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self):
        trainer = self.trainer
        cluster = type(trainer.strategy.cluster_environment).__name__
        total = int(self.all_gather(self.global_rank + 1).sum())
        self.first_step = self.global_step
        print(f"{cluster} node={trainer.node_rank} sum={total} resumed={self.global_step > 0}")

    def training_step(self, batch, _):
        if self.first_step:
            self.trainer.should_stop = True
        elif self.global_step == 2:
            pathlib.Path("training").touch()
        time.sleep(0.05)
        return self.layer(batch).square().mean()

trainer = lightning.Trainer(
    accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=-1, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 2), batch_size=2))
# Gloo's threads sometimes abort a Python that is shutting down, which is no fault of the queue.
trainer.strategy.barrier()
sys.stdout.flush()
os._exit(0)
"""


@pytest.mark.timeout(400)
def test_lightning_trains_on_two_hosts_and_requeues_itself(site, trainers):
    (site.folder / "train.py").write_text(TRAIN)
    script = SCRIPT.format(python=trainers / "python")
    job_id = int(site.ok("sbatch", "--parsable", stdin=script))
    output = site.folder / f"slurm-{job_id}.out"
    until(
        lambda: (site.folder / "training").exists() or site.client.job(job_id).state.is_final, 180
    )
    assert site.client.job(job_id).state == "running", output.read_text()

    site.client.edit(job_id, max_wall_s=90.5)
    until(lambda: "auto-requeue signal" in output.read_text(), 60)
    site.client.edit(job_id, max_wall_s=3600)

    job = site.client.wait(job_id, timeout_s=180)
    text = output.read_text()
    assert (job.state, job.attempt) == ("completed", 1), text
    for node in (0, 1):
        for resumed in (False, True):
            assert f"SLURMEnvironment node={node} sum=3 resumed={resumed}" in text
