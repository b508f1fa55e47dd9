"""Programs that print what real ones print, and sleep instead of computing.

This file is copied under each program's name, so it needs only the standard library.
"""

import math
import os
import random
import sys
import time
from collections.abc import Callable

SECONDS = "DEMO_SECONDS"

_REDRAW_S = 0.5
_COLOURS = {"INFO": 32, "WARNING": 33, "ERROR": 31}
_OUT_OF_MEMORY = """Traceback (most recent call last):
  File "train.py", line 141, in <module>
    main()
  File "train.py", line 118, in main
    loss.backward()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.06 GiB."""
_DIVERGED = """Traceback (most recent call last):
  File "train.py", line 131, in main
    check_finite(val_loss)
FloatingPointError: the validation loss is not finite; try a lower learning rate"""


def train(seconds: float) -> None:
    """Imitate a trainer with tqdm bars, which fails on a large batch or a high learning rate."""
    epochs = int(_flag("epochs", "10"))
    lr = float(_flag("lr", "3e-4"))
    batch = int(_flag("batch-size", "128"))
    _log(f"{_flag('model', 'resnet50')} on {_devices()}, lr {lr:g}, batch size {batch}")
    if batch > 256:
        time.sleep(seconds)
        sys.exit(_OUT_OF_MEMORY)
    decay = float(_flag("wd", "0.05"))
    # A high rate learns fast but settles high, and without weight decay the model overfits.
    speed = 4.5 * (lr / 1e-3) ** 0.3
    floor = 0.35 + 0.4 * math.log10(lr / 1.5e-3) ** 2 + 1.5 * decay
    diverges = lr >= 1e-2 and not decay
    for epoch in range(1, epochs + 1):

        def loss_at(done: float, epoch: int = epoch) -> float:
            run = (epoch - 1 + done) / epochs
            blow_up = math.expm1(14 * max(0, run - 0.3)) if diverges else 0
            return math.nan if blow_up > 4 else _loss(run, speed, floor) + blow_up

        _bar(f"Epoch {epoch}/{epochs}", 640, seconds / epochs, loss_at)
        val_loss = loss_at(1) + (0.1 + 0.6 * math.exp(-30 * decay)) * epoch / epochs
        if math.isnan(val_loss):
            sys.exit(_DIVERGED)
        accuracy = 94 * math.exp(-0.28 * val_loss)
        _log(f"epoch {epoch}  val_loss={val_loss:.4f}  val_acc=\x1b[1;36m{accuracy:.2f}\x1b[0m")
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
            f"step {step}/{steps} loss=\x1b[1;36m{_loss(step / steps):.4f}\x1b[0m"
            f" grad_norm={random.lognormvariate(0, 0.25):.2f} lr=\x1b[35m{rate:.2e}\x1b[0m"
        )
        if step % 100 < every:
            _log(f"step {step}/{steps} val_loss={_loss(step / steps, floor=0.7):.4f}")
        if random.random() < 0.04:
            _log("a batch was too long and has been truncated", "WARNING")
        if step % 500 < every:
            _log(f"saved \x1b[4mcheckpoints/{step:06}\x1b[0m")
        time.sleep(seconds * every / (steps - first))


def evaluate(seconds: float) -> None:
    """Imitate an evaluation with one long progress bar."""
    _log(f"{_flag('model', 'resnet50')} on {_devices()}")
    _bar("Evaluating", 2620, seconds)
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


def _bar(
    title: str, total: int, seconds: float, loss_at: Callable[[float], float] | None = None
) -> None:
    """Draw a bar as tqdm does. `loss_at` gives the loss for the part that is done."""
    frames = max(1, round(seconds / _REDRAW_S))
    for frame in range(frames + 1):
        done = frame / frames
        times = f"{_clock(seconds * done)}<{_clock(seconds * (1 - done))}"
        postfix = f", loss={loss_at(done):.3f}" if loss_at else ""
        print(
            f"\r{title}: {done:4.0%}|{'█' * round(10 * done):10}| {round(total * done)}/{total}"
            f" [{times}, {total / seconds * random.gauss(1, 0.02):.1f}it/s{postfix}]",
            end="" if done < 1 else "\n",
            file=sys.stderr,
            flush=True,
        )
        time.sleep(seconds / frames if done < 1 else 0)


def _log(text: str, level: str = "INFO") -> None:
    print(f"\x1b[2m{time.strftime('%H:%M:%S')}\x1b[0m \x1b[{_COLOURS[level]}m{level}\x1b[0m {text}")


def _flag(name: str, default: str) -> str:
    return dict(zip(sys.argv[1:], sys.argv[2:], strict=False)).get(f"--{name}", default)


def _devices() -> str:
    cards = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{cards}" if cards else "the CPU"


def _loss(done: float, speed: float = 4, floor: float = 0.6) -> float:
    return (floor + 3.2 * math.exp(-speed * done)) * random.gauss(1, 0.03)


def _clock(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(round(seconds), 60))


if __name__ == "__main__":
    planned = float(os.environ.get(SECONDS, "30")) * random.uniform(0.85, 1.15)
    PROGRAMS[os.path.basename(sys.argv[0]).removesuffix(".py")](planned)
