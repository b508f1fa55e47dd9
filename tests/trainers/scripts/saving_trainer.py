"""A PyTorch trainer that needs its DataLoader workers, and some time, to save on SIGTERM.

Each rank writes `ready.RANK` once it trains, and `saved.RANK` with its count of SIGTERMs. Only rank
0 takes long to save; the others exit with an error at once, as launchers least like it.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

terms = []


def count_term(number, frame):
    terms.append(number)


def train(rank, options):
    signal.signal(signal.SIGTERM, count_term)
    is_distributed = "TORCHELASTIC_RUN_ID" in os.environ
    if is_distributed:
        dist.init_process_group("gloo")
    batches = iter(DataLoader(range(10**9), num_workers=2, multiprocessing_context=options.workers))
    next(batches), next(batches)
    Path(f"ready.{rank}").touch()
    while not terms:
        next(batches)
        time.sleep(0.02)
    if is_distributed:
        dist.barrier(dist.new_group())  # a new group needs torchrun's store
    saved_at = time.monotonic() + (options.save_s if rank == 0 else 0.5)
    while time.monotonic() < saved_at:
        print("saving", int(next(batches)))
        time.sleep(0.05)
    Path(f"saved.{rank}").write_text(str(len(terms)))
    sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", default="fork")
    parser.add_argument("--save-s", type=float, default=3)
    parser.add_argument("--spawn", action="store_true")
    options = parser.parse_args()
    if options.spawn:
        torch.multiprocessing.spawn(train, (options,), nprocs=2)
    else:
        train(int(os.environ.get("LOCAL_RANK", 0)), options)
