"""A trainer gets each signal once and keeps its helpers, whatever has started it.

tests/trainers/test_stopping.py does the same with the real tools.
"""

import sys
from pathlib import Path

import pytest

from tests.support.agent import is_alive
from tests.support.waiting import until

RUN = f"{sys.executable} -I -S {Path(__file__).with_name('plain_trainer.py')}"
TRAIN = f"{RUN} train"
FORWARD = "trap 'kill -TERM $pid 2>/dev/null; wait $pid; echo trapped; exit' TERM"


def start(broker, script, trainers=1, shell="bash", **fields):
    key = broker.assign(shell, "-c", script, **{"grace_s": 99} | fields)
    until(lambda: broker.text(key).count("up\n") == trainers)
    broker.started(key)
    return key


def printed(broker, key):
    """Shells and Python have their own words for a process that was terminated."""
    lines = broker.output(key).splitlines()
    return [line for line in lines if line.startswith(("saved", "next", "trapped"))]


def saved(name):
    return f"saved after SIG{name} with its helper"


@pytest.mark.parametrize(
    ("script", "trainers"),
    [
        (f"exec {TRAIN} fork", 1),
        (f"exec {TRAIN} spawn", 1),
        (f"exec {TRAIN} forkserver", 1),
        (f"{TRAIN} | tee /dev/null | cat; echo next", 1),
        (f"exec > >(tee /dev/null); {TRAIN}; echo next", 1),
        (f"{TRAIN} & {TRAIN} & wait; echo next", 2),
        (f"timeout 999 sh -c '{TRAIN}; echo next'; echo next", 1),
        (f"exec {RUN} parent unaware", 1),
        (f"exec {RUN} parent forwarding", 1),
        (f"exec {RUN} parent handling", 1),
        (f"exec {RUN} spawn unaware", 2),
        (f"exec {RUN} spawn handling", 2),
        (f"{RUN} torchrun; echo next", 2),
        (f"exec {RUN} lightning", 2),
    ],
    ids=lambda value: str(value).replace(RUN, "run"),
)
def test_a_stop_lets_each_trainer_save(shared_broker, script, trainers):
    key = start(shared_broker, script, trainers)
    shared_broker.stop(key)
    assert printed(shared_broker, key) == [saved("TERM")] * trainers
    assert (shared_broker.end(key).stopped, shared_broker.end(key).note) == (True, None)


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "script",
    [
        f"trap 'echo trapped; exit' TERM; {TRAIN}; echo next",
        f"trap 'echo trapped; exit' TERM; {TRAIN} & sleep 999; echo next",
        f"{FORWARD}; {TRAIN} & pid=$!; wait $pid; echo next",
    ],
    ids=["foreground", "background", "forwarding"],
)
def test_a_scripts_trap_runs_once_its_trainer_has_saved(shared_broker, shell, script):
    key = start(shared_broker, script, shell=shell)
    shared_broker.stop(key)
    assert printed(shared_broker, key) == [saved("TERM"), "trapped"]


def test_a_script_does_not_clean_up_under_its_trainer(shared_broker):
    key = start(shared_broker, f"trap 'echo trapped' EXIT; {TRAIN}; echo next")
    shared_broker.stop(key)
    assert printed(shared_broker, key) == [saved("TERM"), "trapped"]


@pytest.mark.parametrize(
    ("script", "trainers"),
    [
        (f"{TRAIN} | cat; echo next", 1),
        (f"{RUN} parent forwarding; echo next", 1),
        (f"{RUN} torchrun; echo next", 2),
        (f"{RUN} lightning | cat; echo next", 2),
    ],
    ids=lambda value: str(value).replace(RUN, "run"),
)
def test_another_signal_reaches_the_same_trainers_and_spares_the_script(
    shared_broker, script, trainers
):
    key = start(shared_broker, script, trainers)
    assert shared_broker.signal(key, "USR1") is None
    assert printed(shared_broker, key) == [*[saved("USR1")] * trainers, "next"]


def test_a_trainer_under_a_script_can_answer_the_warning_of_its_time_limit(shared_broker):
    key = start(shared_broker, f"set -e; {TRAIN}; echo next", warn_signal="USR1", warn_before_s=999)
    shared_broker.set_time_limit(key, 999.1)
    assert printed(shared_broker, key) == [saved("USR1")]
    assert (shared_broker.end(key).exit_code, shared_broker.end(key).reason) == (3, "wall_timeout")


def test_a_paused_script_and_its_helpers_do_not_outlast_the_grace_time(shared_broker):
    endless = "sh -c 'trap : TERM; echo up; while :; do sleep 0.05; done'"
    key = start(shared_broker, f"sleep 999 & echo $!; {endless}; echo next", grace_s=0.3)
    shared_broker.stop(key)
    assert (shared_broker.end(key).exit_code, printed(shared_broker, key)) == (137, [])
    assert not is_alive(shared_broker.line(key))
