"""Programs that print what real ones print, and sleep where those would compute.

This file is copied under each program's name, so it needs only the standard library.
"""

import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterator

SECONDS = "DEMO_SECONDS"

_REDRAW_S = 0.5
_COLOURS = {"INFO": 32, "WARNING": 33, "ERROR": 31}
_OUT_OF_MEMORY = """Traceback (most recent call last):
  File "train.py", line 141, in <module>
    main()
  File "train.py", line 118, in main
    loss.backward()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.06 GiB."""


def train(seconds: float) -> None:
    """Imitate a trainer with tqdm bars, which fails on a large batch or a high learning rate."""
    epochs = int(_flag("epochs", "10"))
    lr = float(_flag("lr", "3e-4"))
    batch = int(_flag("batch-size", "128"))
    _log(f"{_flag('model', 'resnet50')} on {_devices()}, lr {lr:g}, batch size {batch}")
    if batch > 256:
        time.sleep(seconds)
        sys.exit(_OUT_OF_MEMORY)
    for epoch in range(1, epochs + 1):
        for done in _bar(f"Epoch {epoch}/{epochs}", 640, seconds / epochs):
            loss = _loss((epoch - 1 + done) / epochs)
        if lr >= 1e-2 and _flag("seed", "") == "1" and epoch == 2:
            _log("the loss is NaN; try a lower learning rate", "ERROR")
            sys.exit(1)
        _log(f"val_loss {loss:.3f}  top-1 \x1b[1;36m{86 - 11 * loss:.1f}\x1b[0m")
    _log("saved checkpoints/best.pt")


def finetune(seconds: float) -> None:
    """Imitate a resumed fine-tuning run that logs every few steps."""
    steps = 5000
    first = 1900
    _log(f"{_flag('model', 'llama-8b')} on {_flag('data', 'chat')}, sharded over {_devices()}")
    _log(f"resuming from \x1b[4mcheckpoints/{first:06}\x1b[0m")
    every = max(10, round((steps - first) * 1.5 / seconds / 10) * 10)
    for step in range(first, steps + 1, every):
        rate = 1e-5 * (1 + math.cos(math.pi * step / steps))
        _log(
            f"step {step}/{steps}  loss \x1b[1;36m{_loss(step / steps):.4f}\x1b[0m"
            f"  lr {rate:.2e}  \x1b[35m{random.gauss(18.4, 0.3):.1f}k tok/s\x1b[0m"
        )
        if random.random() < 0.06:
            _log(f"gradient norm {random.uniform(4, 9):.1f} was clipped", "WARNING")
        if step % 500 < every:
            _log(f"saved \x1b[4mcheckpoints/{step:06}\x1b[0m")
        time.sleep(seconds * every / (steps - first))


def evaluate(seconds: float) -> None:
    """Imitate an evaluation with one long progress bar."""
    _log(f"{_flag('model', 'resnet50')} on {_devices()}")
    for _ in _bar("Evaluating", 2620, seconds):
        pass
    _log(f"score \x1b[1;32m{random.uniform(61, 78):.1f}\x1b[0m, written to results.json")


def preprocess(seconds: float) -> None:
    """Imitate a CPU job that counts its shards."""
    shards = 24
    for shard in range(1, shards + 1):
        time.sleep(seconds / shards)
        _log(f"processed {shard}/{shards} shards, {random.randint(11000, 12500):,} clips")


def serve(seconds: float) -> None:
    """Imitate an inference server, which shows no progress."""
    _log(f"{_flag('model', 'whisper')} is ready on {_devices()}")
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(random.uniform(0.5, 4))
        if random.random() < 0.1:
            _log("POST /transcribe \x1b[33m413\x1b[0m the clip is too long", "WARNING")
        else:
            _log(f"POST /transcribe \x1b[32m200\x1b[0m {random.randint(180, 900)} ms")


PROGRAMS: dict[str, Callable[[float], None]] = {
    program.__name__: program for program in (train, finetune, evaluate, preprocess, serve)
}


def _bar(title: str, total: int, seconds: float) -> Iterator[float]:
    """Draw a bar as tqdm does, and yield the part that is done."""
    frames = max(1, round(seconds / _REDRAW_S))
    for frame in range(frames + 1):
        done = frame / frames
        times = f"{_clock(seconds * done)}<{_clock(seconds * (1 - done))}"
        print(
            f"\r{title}: {done:4.0%}|{'█' * round(20 * done):20}| {round(total * done)}/{total}"
            f" [{times}, {total / seconds * random.gauss(1, 0.02):.2f}it/s]",
            end="" if done < 1 else "\n",
            file=sys.stderr,
            flush=True,
        )
        yield done
        time.sleep(seconds / frames if done < 1 else 0)


def _log(text: str, level: str = "INFO") -> None:
    print(f"\x1b[2m{time.strftime('%H:%M:%S')}\x1b[0m \x1b[{_COLOURS[level]}m{level}\x1b[0m {text}")


def _flag(name: str, default: str) -> str:
    return dict(zip(sys.argv[1:], sys.argv[2:], strict=False)).get(f"--{name}", default)


def _devices() -> str:
    cards = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{cards}" if cards else "the CPU"


def _loss(done: float) -> float:
    return 0.6 + 3.2 * math.exp(-4 * done) + random.gauss(0, 0.02)


def _clock(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(round(seconds), 60))


if __name__ == "__main__":
    planned = float(os.environ.get(SECONDS, "30")) * random.uniform(0.85, 1.15)
    PROGRAMS[os.path.basename(sys.argv[0]).removesuffix(".py")](planned)
