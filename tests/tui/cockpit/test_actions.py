"""Acting on jobs, by keys, against a real broker."""

from tests.support.cockpit import open_cockpit


def states(broker):
    return [job.state for job in reversed(broker.client.jobs().jobs)]


async def test_a_question_defaults_to_no_and_keeps_its_target(broker, agent, submit):
    first, second = submit("first"), submit("second")
    agent.running(second)
    async with open_cockpit(broker) as seat:
        await seat.press("x")
        await seat.sees("Cancel job 1?")
        await seat.press("enter")
        await seat.sees_no("Cancel job 1?")
        await seat.press("x")
        agent.finish(first)
        await seat.until(lambda: seat.app.dashboard.queue.model.selected == second)
        await seat.press("y")
        await seat.sees("Job 1 has already ended")
    assert states(broker) == ["completed", "running"]


async def test_marked_jobs_are_held_released_raised_and_cancelled_together(broker, submit):
    submit("a"), submit("b"), submit("c", count=2)
    job = broker.client.job
    async with open_cockpit(broker) as seat:
        await seat.burst(" j p")
        await seat.sees("2 marked", "3 held")
        await seat.press("p")
        await seat.sees("Released 3 jobs (1, 3, 4)")
        await seat.burst("+++-")
        await seat.until(lambda: seat.pane("#queue").count("queued") == 3 and job(4).priority == 2)
        await seat.press("x")
        await seat.sees("Cancel 3 jobs (1, 3, 4)?")
        await seat.click("Yes")
        await seat.sees("Cancelled 3 jobs")
        await seat.sees_no("marked")
    assert states(broker) == ["cancelled", "queued", "cancelled", "cancelled"]
    assert [job(id).priority_delta for id in (1, 2, 3)] == [2, 0, 2]


async def test_preempt_is_offered_only_for_a_preemptible_job(broker, agent, submit):
    submit("fixed")
    agent.running(submit("yielding", preemptible=True))
    async with open_cockpit(broker, size=(160, 40)) as seat:
        await seat.burst("Py")
        await seat.burst("jP")
        await seat.sees("Preempt job 2?")
        await seat.press("y")
        await seat.until(lambda: broker.client.job(2).attempt == 1)
    assert [stop.reason for stop in agent.stops if stop.key.startswith("1.")] == []


async def test_rerun_of_an_array_is_for_its_failures_and_of_a_job_goes_through_the_form(
    broker, agent, submit
):
    submit("tune", "{i}", count=3)
    for id, code in ((1, 0), (2, 1), (3, 1)):
        agent.finish(id, code)
    async with open_cockpit(broker) as seat:
        await seat.press("r")
        await seat.sees("Rerun 2 jobs (2, 3)?")
        await seat.press("y")
        await seat.sees("Queued 2 jobs (4, 5)")
        await seat.burst("/id:1", "enter", "jr", " --again", "ctrl+s")
        await seat.sees("Submitted job 6")
        await seat.until(lambda: seat.app.dashboard.queue.model.selected == 6)
    assert broker.client.job(6).cmd == ["tune", "0", "--again"]


async def test_the_other_screens_open_by_key_and_esc_comes_back(broker, submit):
    submit("train", "a b")
    async with open_cockpit(broker) as seat:
        for key, screen in {"enter": "Job", "e": "Job", "t": "Timeline", "E": "Submit"}.items():
            await seat.press(key)
            assert type(seat.app.screen).__name__ == f"{screen}Screen"
            await seat.press("escape")
        await seat.press("y")
        await seat.until(lambda: seat.app.clipboard == "train 'a b'")


async def test_a_viewer_is_offered_nothing_that_changes_a_job(broker, agent, submit):
    submit("train", hold=True)
    token = broker.client.create_token("wall", "viewer").secret
    async with open_cockpit(broker, token=token) as seat:
        await seat.sees("read only", "train")
        await seat.burst("npxyrE+ x2Dy1?")
        await seat.sees("Help: Queue")
        assert not any(word in seat.text().lower() for word in ("cancel", "new job", "priority"))
    assert broker.client.job(1).held
    assert not broker.client.workers()[0].draining


async def test_a_user_may_change_only_their_own_jobs_and_hears_only_of_those(broker, agent, submit):
    token = broker.client.create_token("zoe").secret
    theirs, mine = submit("theirs"), submit("mine", client=broker.client_with(token))
    agent.running(mine)
    async with open_cockpit(broker, token=token) as seat:
        await seat.sees("theirs")
        assert "x cancel" not in seat.text()
        await seat.burst("ax")
        await seat.sees("Cancel job 2?")
        await seat.press("escape")
        agent.finish(theirs)
        agent.finish(mine)
        await seat.sees("Job 2 completed")
        assert "Job 1 completed" not in seat.text()


async def test_a_burst_of_endings_is_one_toast(broker, submit):
    ids = [submit("job") for _ in range(5)]
    async with open_cockpit(broker) as seat:
        broker.client.bulk("cancel", ids)
        await seat.sees("5 jobs of yours ended", "5 cancelled")


async def test_quitting_at_once_does_not_lose_an_action(broker, submit):
    submit("job")
    async with open_cockpit(broker) as seat:
        await seat.sees("x cancel")
        await seat.burst("xyq")
        await seat.until(lambda: seat.app.return_code == 0)
        assert states(broker) == ["cancelled"]


async def test_an_action_while_the_broker_is_away_says_so(broker, submit):
    submit("job")
    async with open_cockpit(broker) as seat:
        await seat.sees("x cancel")
        broker.stop()
        await seat.burst("p")
        await seat.until(lambda: [toast.severity for toast in seat.app._notifications] == ["error"])
        broker.start()
    assert not broker.client.job(1).held


async def test_a_running_job_is_sent_the_signal_that_is_typed(broker, agent, submit):
    agent.running(submit("train"))
    async with open_cockpit(broker) as seat:
        await seat.sees("running")
        await seat.burst("K", "[/b]", "enter")
        await seat.sees("Send which signal to job 1?", "'[/b]' is not a signal")
        await seat.press("ctrl+u")
        await seat.burst("usr1", "enter")
        await seat.sees("Sent SIGUSR1 to job 1.")
    assert [name for _, name in agent.signals.values()] == ["USR1"]


async def test_the_form_shows_that_an_edited_job_keeps_running(broker, agent, submit):
    agent.running(submit("train", max_wall_s=60))
    async with open_cockpit(broker) as seat:
        await seat.sees("running")
        await seat.press("E")
        await seat.sees("Edit job 1", "Keeps running on atlas")
        await seat.burst(" --more")
        await seat.sees("only its time limit, name")
