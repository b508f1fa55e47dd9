"""A user's own local set-up, made by `gpudeck up`, for tests that run real jobs from the CLI.

Import both fixtures into a test module or a conftest.
"""

import pytest

from gpudeck.client.blocking import client_of
from gpudeck.connection import Connection, local_url
from gpudeck.home import Home
from gpudeck.models.state import LIVE_STATES
from tests.support.cli import Cli
from tests.support.waiting import until

HOST = "box"


class Local(Cli):
    """Runs commands in a home of its own, whose broker takes a free port to disturb no real one."""

    def __init__(self, folder):
        super().__init__({"GPUDECK_HOME": folder})
        self.home = Home.at(folder)
        folder.mkdir(exist_ok=True)
        self.home.config_file.write_text("[broker]\nport = 0\n")

    @property
    def url(self):
        return local_url(self.home)

    def client(self):
        return client_of(Connection((self.url,), self.home.admin_token_file.read_text().strip()))

    def submit(self, *words, **options):
        """Submit a job and return its id, or an array and return its name."""
        name = self.ok("submit", *words, **options).out.strip()
        return int(name) if name.isdigit() else name

    def job(self, job_id):
        return self.ok("status", job_id, "--json").json

    def until_state(self, job_id, state):
        until(lambda: self.job(job_id)["state"] == state)

    def cancel_all(self):
        with self.client() as client:
            if ids := [job.id for job in client.jobs(states=LIVE_STATES, limit=10_000).jobs]:
                client.bulk("cancel", ids)
                until(lambda: not client.jobs(states=LIVE_STATES, limit=1).total)


@pytest.fixture(scope="session")
def shared_deck(tmp_path_factory):
    deck = Local(tmp_path_factory.mktemp("deck"))
    try:
        deck.ok("up", "--name", HOST, "--cpus", 8, "--simulate-gpus", "24G,24G")
        yield deck
    finally:
        deck.ok("down")


@pytest.fixture
def deck(shared_deck, tmp_path, monkeypatch):
    """One worker with two 24G cards and no live job, but with earlier tests' history."""
    monkeypatch.chdir(tmp_path)
    yield shared_deck
    shared_deck.cancel_all()
