"""A stand-in for a trainer and its launchers, made of the standard library alone.

`train` prints "up", waits for a signal, takes a while to save, and prints which signals it got and
whether its helper is alive. The other roles start it in the ways that real launchers do.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time

TRAIN = [sys.executable, __file__, "train"]
received = []


def say(text):
    os.write(1, f"{text}\n".encode())


def on_signals(action):
    def handle(number, frame):
        received.append(signal.Signals(number).name)
        action(number)

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, handle)


def train(start_method="fork", action=lambda number: None):
    helper = multiprocessing.get_context(start_method).Process(target=time.sleep, args=(999,))
    helper.start()
    on_signals(action)
    say("up")
    while not received:
        time.sleep(0.01)
    time.sleep(0.8)
    say(f"saved after {' '.join(received)} with{'' if helper.is_alive() else 'out'} its helper")
    helper.kill()
    sys.exit(3)


def parent(habit):
    """Waits for a trainer, and then starts its next command."""
    child = subprocess.Popen(TRAIN)
    if habit != "unaware":
        on_signals(child.send_signal if habit == "forwarding" else lambda number: None)
    child.wait()
    if not received:
        say("next")


def spawn(habit):
    """Like mp.spawn, it ends the other rank once one has failed."""
    ranks = [multiprocessing.get_context("spawn").Process(target=train) for _ in range(2)]
    for rank in ranks:
        rank.start()
    if habit == "handling":
        on_signals(lambda number: None)
    multiprocessing.connection.wait([rank.sentinel for rank in ranks])
    for rank in ranks:
        rank.join() if received else rank.terminate()


def torchrun():
    """Like torchrun, it forwards to each rank's whole process group."""
    os.environ["TORCHELASTIC_RUN_ID"] = "none"
    ranks = [start_rank(rank, start_new_session=True) for rank in range(2)]
    on_signals(lambda number: [os.killpg(rank.pid, number) for rank in ranks])
    while any(rank.poll() is None for rank in ranks):
        time.sleep(0.01)


def lightning():
    """Like Lightning's rank 0, it trains too, and forwards only SIGTERM."""
    os.environ["LOCAL_RANK"] = "0"
    other = start_rank(1)
    train("spawn", lambda number: number == signal.SIGTERM and other.terminate())


def start_rank(rank, **options):
    return subprocess.Popen(TRAIN, env=os.environ | {"LOCAL_RANK": str(rank)}, **options)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
