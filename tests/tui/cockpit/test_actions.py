"""Acting on jobs, by keys, against a real broker."""

from tests.support.cockpit import open_cockpit


def states(broker):
    return [job.state for job in reversed(broker.client.jobs().jobs)]


async def test_a_question_defaults_to_no_and_keeps_its_target(broker, agent, submit):
    first, second = submit("first"), submit("second")
    agent.running(second)
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("x")
        await cockpit.wait_for_text("Cancel job 1?")
        await cockpit.press("enter")
        await cockpit.wait_for_no_text("Cancel job 1?")
        await cockpit.press("x")
        agent.finish(first)
        await cockpit.wait_until(lambda: cockpit.app.dashboard.queue.model.selected == second)
        await cockpit.press("y")
        await cockpit.wait_for_text("Job 1 has already ended")
    assert states(broker) == ["completed", "running"]


async def test_marked_jobs_are_held_released_raised_and_cancelled_together(broker, submit):
    submit("a"), submit("b"), submit("c", count=2)
    job = broker.client.job
    async with open_cockpit(broker) as cockpit:
        await cockpit.send_at_once(" j p")
        await cockpit.wait_for_text("2 marked", "3 held")
        await cockpit.press("p")
        await cockpit.wait_for_text("Released 3 jobs (1, 3, 4)")
        await cockpit.send_at_once("+++-")
        await cockpit.wait_until(
            lambda: cockpit.pane("#queue").count("queued") == 3 and job(4).priority == 2
        )
        await cockpit.press("x")
        await cockpit.wait_for_text("Cancel 3 jobs (1, 3, 4)?")
        await cockpit.click("Yes")
        await cockpit.wait_for_text("Cancelled 3 jobs")
        await cockpit.wait_for_no_text("marked")
    assert states(broker) == ["cancelled", "queued", "cancelled", "cancelled"]
    assert [job(id).priority_delta for id in (1, 2, 3)] == [2, 0, 2]


async def test_a_user_is_offered_preempt_only_for_a_preemptible_job(broker, agent, submit):
    token = broker.client.create_token("ana").secret
    ana = broker.client_with(token)
    submit("fixed", client=ana)
    agent.running(submit("yielding", client=ana, preemptible=True))
    async with open_cockpit(broker, size=(160, 40), token=token) as cockpit:
        await cockpit.send_at_once("Py")
        await cockpit.send_at_once("jP")
        await cockpit.wait_for_text("Preempt job 2?")
        await cockpit.press("y")
        await cockpit.wait_until(lambda: broker.client.job(2).attempt == 1)
    assert [stop.reason for stop in agent.stops if stop.key.startswith("1.")] == []


async def test_a_user_requeues_a_running_job_and_hears_why_another_cannot_be(broker, agent, submit):
    token = broker.client.create_token("ana").secret
    ana = broker.client_with(token)
    agent.running(submit("hangs", client=ana))
    agent.running(submit("once", client=ana, requeue=False))
    async with open_cockpit(broker, size=(160, 40), token=token) as cockpit:
        await cockpit.press("a", "R")
        await cockpit.wait_for_text("Requeue 2 jobs (1, 2)?")
        await cockpit.press("y")
        await cockpit.wait_for_text("Requeued job 1.", "Job 2 was submitted with --no-requeue.")
        await cockpit.wait_until(lambda: broker.client.job(1).attempt == 1)
    assert broker.client.attempts(1)[0].termination_reason == "requeued"
    assert not broker.client.job(2).stopping


async def test_rerun_of_an_array_is_for_its_failures_and_of_a_job_goes_through_the_form(
    broker, agent, submit
):
    submit("tune", "{i}", count=3)
    for id, code in ((1, 0), (2, 1), (3, 1)):
        agent.finish(id, code)
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("r")
        await cockpit.wait_for_text("Rerun 2 jobs (2, 3)?")
        await cockpit.press("y")
        await cockpit.wait_for_text("Queued 2 jobs (4, 5)")
        await cockpit.send_at_once("/id:1", "enter", "jr", " --again", "ctrl+s")
        await cockpit.wait_for_text("Submitted job 6")
        await cockpit.wait_until(lambda: cockpit.app.dashboard.queue.model.selected == 6)
    assert broker.client.job(6).cmd == ["tune", "0", "--again"]


async def test_the_other_screens_open_by_key_and_esc_comes_back(broker, submit):
    submit("train", "a b")
    async with open_cockpit(broker) as cockpit:
        for key, screen in {"enter": "Job", "e": "Job", "t": "Timeline", "E": "Submit"}.items():
            await cockpit.press(key)
            assert type(cockpit.app.screen).__name__ == f"{screen}Screen"
            await cockpit.press("escape")
        await cockpit.press("y")
        await cockpit.wait_until(lambda: cockpit.app.clipboard == "train 'a b'")


async def test_a_viewer_is_offered_nothing_that_changes_a_job(broker, agent, submit):
    submit("train", hold=True)
    token = broker.client.create_token("wall", "viewer").secret
    async with open_cockpit(broker, token=token) as cockpit:
        await cockpit.wait_for_text("read only", "train")
        await cockpit.send_at_once("npxyrE+ x2Dy1?")
        await cockpit.wait_for_text("Help: Queue")
        hidden = ("cancel", "new job", "priority", "signal")
        assert not any(word in cockpit.text().lower() for word in hidden)
        await cockpit.press("escape", "t", "question_mark")
        await cockpit.wait_for_text("Show the next two weeks")
        assert "Plan maintenance" not in cockpit.text()
    assert broker.client.job(1).held
    assert not broker.client.workers()[0].draining


async def test_a_user_may_change_only_their_own_jobs_and_hears_only_of_those(broker, agent, submit):
    token = broker.client.create_token("zoe").secret
    theirs, mine = submit("theirs"), submit("mine", client=broker.client_with(token))
    agent.running(mine)
    async with open_cockpit(broker, token=token) as cockpit:
        await cockpit.wait_for_text("theirs")
        assert "x cancel" not in cockpit.text()
        await cockpit.send_at_once("ax")
        await cockpit.wait_for_text("Cancel job 2?")
        await cockpit.press("escape")
        agent.finish(theirs)
        agent.finish(mine)
        await cockpit.wait_for_text("Job 2 completed")
        assert "Job 1 completed" not in cockpit.text()


async def test_the_key_bar_offers_attach_only_on_a_job_with_a_terminal(broker, submit):
    submit("plain", hold=True)
    submit("shell", hold=True, tty=True)
    async with open_cockpit(broker, size=(200, 40)) as cockpit:
        await cockpit.wait_for_text("plain", "x cancel")
        await cockpit.press("down")
        await cockpit.wait_for_text("o attach")
        await cockpit.press("up")
        await cockpit.wait_for_no_text("o attach")


async def test_a_burst_of_ended_jobs_is_one_toast(broker, submit):
    ids = [submit("job") for _ in range(5)]
    async with open_cockpit(broker) as cockpit:
        broker.client.bulk("cancel", ids)
        await cockpit.wait_for_text("5 jobs of yours ended", "5 cancelled")


async def test_quitting_at_once_does_not_lose_an_action(broker, submit):
    submit("job")
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("x cancel")
        await cockpit.send_at_once("xyq")
        await cockpit.wait_until(lambda: cockpit.app.return_code == 0)
        assert states(broker) == ["cancelled"]


async def test_an_action_while_the_broker_is_away_says_so(broker, submit):
    submit("job")
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("x cancel")
        broker.stop()
        await cockpit.send_at_once("p")
        await cockpit.wait_until(
            lambda: [toast.severity for toast in cockpit.app._notifications] == ["error"]
        )
        broker.start()
    assert not broker.client.job(1).held


async def test_a_running_job_is_sent_the_signal_that_is_typed(broker, agent, submit):
    agent.running(submit("train"))
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("running")
        await cockpit.send_at_once("K", "[/b]", "enter")
        await cockpit.wait_for_text("Send which signal to job 1?", "'[/b]' is not a signal")
        await cockpit.press("ctrl+u")
        await cockpit.send_at_once("usr1", "enter")
        await cockpit.wait_for_text("Sent SIGUSR1 to job 1.")
    assert [name for _, name in agent.signals.values()] == ["USR1"]


async def test_the_form_shows_that_an_edited_job_keeps_running(broker, agent, submit):
    agent.running(submit("train", max_wall_s=60))
    async with open_cockpit(broker) as cockpit:
        await cockpit.wait_for_text("running")
        await cockpit.press("E")
        await cockpit.wait_for_text("Edit job 1", "Keeps running on atlas")
        await cockpit.send_at_once(" --more")
        await cockpit.wait_for_text("only its time limit, name")
