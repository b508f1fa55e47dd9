"""Time limits and signals from the command line, with real processes."""

import gzip
import sys
from pathlib import Path

import pytest

from tests.support.agent import wait_for
from tests.support.local import deck, shared_deck
from tests.support.waiting import until

__all__ = ["deck", "shared_deck"]

LOOP = "echo ready; while :; do sleep 0.05; done"


def test_a_signal_reaches_the_job(deck):
    job_id = deck.submit("--shell", "--", f"trap 'echo heard; exit 0' USR1; {LOOP}")
    until(lambda: "ready" in deck("logs", job_id).out)
    assert deck.ok("signal", job_id, "usr1").out == f"Sent SIGUSR1 to job {job_id}.\n"
    deck.ok("wait", job_id)
    assert "heard" in deck.ok("logs", job_id).out
    assert "not a signal" in deck.fails("signal", job_id, "USR9")
    assert "already ended" in deck.fails("signal", job_id, "USR1")


@pytest.mark.slow
def test_a_job_is_stopped_at_the_limit_that_it_was_given_while_it_ran(deck):
    job_id = deck.submit("--max-wall", "1h", "--", "sleep", 600)
    deck.until_state(job_id, "running")
    deck.ok("edit", job_id, "--max-wall", 6, "--name", "short")
    deck("wait", job_id)
    job = deck.job(job_id)
    assert (job["termination_reason"], job["name"]) == ("wall_timeout", "short")


@pytest.mark.slow
def test_an_extended_job_outlives_its_first_limit(deck):
    script = f"sleep 7; echo past; {wait_for(Path('go').absolute())}"
    job_id = deck.submit("--max-wall", 6, "--shell", "--", script)
    deck.until_state(job_id, "running")
    deck.ok("edit", job_id, "--max-wall", "1h")
    until(lambda: "past" in deck("logs", job_id).out)
    Path("go").touch()
    deck.ok("wait", job_id)


def test_a_job_is_requeued_at_its_limit_with_the_files_in_its_private_folder(deck):
    script = "echo attempt >> ckpt; [ $(wc -l < ckpt) = 3 ] || sleep 600"
    flags = ["--no-cwd", "--max-wall", 1, "--timeout-retries", 2]
    job_id = deck.submit(*flags, "--shell", "--", script)
    deck.ok("wait", job_id)
    assert "2 of 2 times at its time limit" in deck.ok("status", job_id).out


def test_a_trainer_that_writes_into_gzip_saves_and_its_output_is_whole(deck):
    Path("train.py").write_text(
        "import pathlib, signal, time\n"
        "def save(*_):\n"
        "    time.sleep(0.3)\n"
        "    raise SystemExit(print('saved'))\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "pathlib.Path('ready').touch()\n"
        "time.sleep(600)\n"
    )
    job_id = deck.submit("--shell", "--", f"{sys.executable} train.py | sort | gzip > log.gz")
    until(Path("ready").exists)
    deck.ok("cancel", job_id)
    deck("wait", job_id)
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"saved\n"
