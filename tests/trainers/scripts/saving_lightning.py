"""Lightning's DDP with two ranks. It writes the same files as saving_trainer.py."""

import signal
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

terms = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if self.global_step == 5:
            Path(f"ready.{self.global_rank}").touch()
            # Lightning's handler starts a collective of its own, so the ranks must be at the same
            # point when it runs.
            while not self.trainer.received_sigterm:
                time.sleep(0.02)
        return self.layer(batch.float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def train_dataloader(self):
        return DataLoader(range(10_000), num_workers=2)


class Witness(lightning.Callback):
    def setup(self, trainer, module, stage):
        # Lightning calls this handler after its own.
        signal.signal(signal.SIGTERM, lambda number, frame: terms.append(number))

    def on_train_batch_end(self, trainer, *_):
        # Under ddp_spawn, Lightning calls `on_exception` in the parent process alone.
        if trainer.received_sigterm and sys.argv[1] == "ddp_spawn":
            trainer.save_checkpoint("checkpoints/last.ckpt")
            self.on_exception(trainer)

    def on_exception(self, trainer, *_):
        time.sleep(1 + 2 * trainer.global_rank)
        Path(f"saved.{trainer.global_rank}").write_text(str(len(terms)))


if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[1],
        callbacks=[Witness(), ModelCheckpoint("checkpoints", save_on_exception=True)],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
    ).fit(Model())
