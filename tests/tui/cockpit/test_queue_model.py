"""The queue's lines, filter and cursor, with no screen."""

import asyncio
import random

import pytest

from gpudeck_tui.dashboard.queue_filter import QueueFilter
from gpudeck_tui.dashboard.queue_model import SORT_ORDERS, QueueModel
from gpudeck_tui.feed import Feed
from gpudeck_tui.feed.cache import ENDED_KEPT
from gpudeck_tui.feed.polling import EtaPoller
from tests.support.frozen_cluster import FrozenClient, ago, row, update, worker


@pytest.fixture
def model():
    feed = Feed(FrozenClient())
    model = QueueModel(feed)
    feed.subscribe(model.apply)
    feed.receive(update(workers=[worker("gpu1"), worker("gpu10")]))
    return model


def send(model, *rows):
    model.feed.receive(update(1, jobs=list(rows)))


def arrange(model, text="", order="state", reverse=False):
    list(model.arrange(text, order, reverse))


def lines(model):
    return [model.listing.at(index) for index in range(len(model.listing))]


def member(id, command="true", state="queued", **fields):
    return row(id, command, state, array_id=10, array_index=id - 10, array_size=3, **fields)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("state:failed owner:ana lr=", [1]),
        ("state:fa", [1, 2]),
        ("STATE:Failed,held", [1, 2, 4]),
        ("state:queued", [5]),
        ("state:live", [3, 4, 5]),
        ("state:", [1, 2, 3, 4, 5]),
        ("owner:ana", [1, 3, 4, 5]),
        ("owner:an", [1, 2, 3, 4, 5]),
        ("!owner:me", [2]),
        ("on:gpu1", [1, 3]),
        ("on:gpu1:1", [3]),
        ("project:VISION", [3]),
        ("id:2-4", [2, 3, 4]),
        ("4", [4]),
        ('"py --lr"', [1, 2]),
        ("[/data]", [5]),
        ("http://x", []),
        ("state:nope", []),
        ("id:x", []),
    ],
)
def test_filters(model, text, ids):
    send(
        model,
        row(1, "a.py --lr=1", "failed", worker="gpu1", gpu_indices=[0]),
        row(2, "a.py --lr=2", "failed", "anatole", worker="gpu10", gpu_indices=[1]),
        row(3, "b.py", "running", worker="gpu1", gpu_indices=[1, 2], project="vision"),
        row(4, held=True),
        row(5, "ls [/data]"),
    )
    arrange(model, text)
    assert sorted(lines(model)) == ids


def test_the_broker_is_asked_for_as_little_history_as_the_filter_allows(model):
    scope = QueueFilter("state:failed owner:zoe on:gpu1 !project:x id:3-9", model.feed).scope
    assert (scope.states, scope.owner, scope.worker) == (("failed",), "zoe", "gpu1")
    assert (scope.project, scope.before_id) == (None, 10)
    assert not QueueFilter("state:running", model.feed).scope.states


def test_running_jobs_come_first_then_the_queue_by_priority_then_the_latest_to_end(model):
    ended = [row(1, state="failed", finished_at=ago(1)), row(2, state="failed", finished_at=ago(5))]
    send(model, *ended, row(3, held=True), row(4), row(5, priority=1), row(6, state="running"))
    assert lines(model) == [6, 5, 4, 3, 1, 2]


def test_an_array_is_one_line_named_for_what_its_members_share(model):
    send(model, *(member(10 + n, f"t.py --lr=0.{n} out/{n} -v") for n in range(3)), row(13))
    assert lines(model) == [-10, 13]
    assert model.feed.arrays[10].command == "t.py --lr=* out/* -v"
    model.unfold(10, True)
    assert lines(model) == [-10, 10, 11, 12, 13]


def test_a_filter_shows_the_members_that_it_picks_and_actions_keep_to_them(model):
    send(model, member(10), member(11, state="failed"), member(12))
    arrange(model, "state:failed")
    assert lines(model) == [-10, 11]
    assert model.listing.job_ids(-10) == [11]


def test_the_cursor_follows_its_job(model):
    send(model, row(1), row(2), row(3))
    model.move_to(1)
    send(model, row(2, state="completed"), row(4, state="running"))
    assert (model.selected, model.index) == (2, 3)
    arrange(model, order="id")
    assert (model.selected, model.index) == (2, 2)


def test_an_untouched_cursor_keeps_to_a_job_that_runs(model):
    send(model, row(2, state="running"))
    send(model, row(1, state="running"))
    assert model.selected == 2
    send(model, row(2, state="completed"))
    assert model.selected == 1


def test_a_job_is_revealed_when_it_arrives(model):
    send(model, row(1, state="running"))
    model.reveal(11)
    assert not model.chosen_entries()
    send(model, member(10), member(11), member(12))
    assert model.selected == -10


def test_memory_holds_only_the_latest_ended_jobs(model):
    send(model, row(1, state="completed"))
    model.marks.add(1)
    send(model, *(row(id, state="completed") for id in range(2, ENDED_KEPT + 50)))
    assert len(model.feed.jobs) == len(model.listing) == ENDED_KEPT
    assert not model.marks


def test_a_new_snapshot_drops_what_the_broker_no_longer_has(model):
    send(model, row(1), member(10))
    model.feed.receive(update(jobs=[row(2)]))
    assert (lines(model), model.selected) == ([2], 2)


def test_changes_during_a_long_sort_are_not_lost(model):
    send(model, *map(row, range(1, 600)))
    steps = model.arrange("state:queued", "id", False)
    next(steps)
    send(model, row(1, state="running"), row(700))
    list(steps)
    assert lines(model) == [700, *range(599, 1, -1)]


@pytest.mark.parametrize("order", SORT_ORDERS)
def test_a_listing_kept_up_by_changes_equals_one_made_afresh(model, order):
    rng = random.Random(order)
    arrange(model, "!state:failed", order, reverse=rng.random() < 0.5)
    for _ in range(120):
        id, state = rng.randrange(1, 30), rng.choice(["queued", "running", "failed", "completed"])
        array = {"array_id": id // 5 * 5, "array_size": 5} if id >= 15 else {}
        known = model.feed.jobs.get(id)
        if not (known and known.state.is_final):
            send(model, row(id, f"run {id % 4}", state, priority=rng.randrange(3), **array))
        assert [model.listing.index(entry) for entry in lines(model)] == [
            *range(len(model.listing))
        ]
    kept = lines(model)
    arrange(model, "!state:failed", order, model.listing.reverse)
    assert lines(model) == kept


def test_a_change_tells_new_metrics_from_other_news(model):
    send(model, row(1, state="running"), row(2, state="running"))
    loss = {"metrics": {"loss": 0.5}, "main_metric": "loss"}
    rows = [row(1, state="running", **loss), row(2, state="failed", **loss), row(3)]
    change = model.feed.apply(update(1, jobs=rows))
    assert (change.jobs, change.only_metrics) == ({1, 2, 3}, {1})


@pytest.mark.parametrize(
    ("news", "asks_at_once"),
    [({"metrics": {"loss": 0.5}, "main_metric": "loss"}, False), ({"priority": 5}, True)],
)
async def test_a_new_metric_waits_for_the_regular_poll_of_etas(model, news, asks_at_once):
    send(model, row(1, state="running"))
    poller, answered = EtaPoller(model.feed), asyncio.Event()
    model.feed.subscribe(lambda change: answered.set())
    poller.watch(model.feed.jobs.values(), [])
    polling = asyncio.create_task(poller.run())
    await answered.wait()
    polling.cancel()
    send(model, row(1, state="running", **news))
    poller.watch(model.feed.jobs.values(), [])
    assert poller._due.is_set() == asks_at_once


def test_a_large_array_that_ends_pushes_out_its_own_members_and_no_other_job(model):
    send(model, row(1, state="completed"))
    for first in range(10, 3010, 500):
        ids = range(first, first + 500)
        send(model, *(row(id, state="completed", array_id=10, array_size=3000) for id in ids))
    assert sorted(lines(model)) == [-10, 1]
    assert len(model.feed.jobs) == ENDED_KEPT and 3009 in model.feed.jobs
