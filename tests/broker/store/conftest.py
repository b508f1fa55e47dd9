from contextlib import ExitStack, closing

import pytest

from gpudeck_broker.store import Database
from tests.support.postgres import shared_server
from tests.support.waiting import until


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/state/gpudeck.db"


@pytest.fixture
def postgres_url():
    return shared_server().new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """The URL of an empty database, once for each backend."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def connect():
    """A function that opens a `Database`, which becomes the leader unless `lead` is false."""

    def connect(url, lead=True):
        database = stack.enter_context(closing(Database(url)))
        if lead:
            until(database.lead)
        return database

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def db(url, connect):
    return connect(url)
