"""An admin's rules, private jobs and a person's own notifications, as the cockpit shows them."""

from tests.support.cockpit import open_cockpit


async def test_a_user_sees_whose_hold_it_is_and_nothing_of_a_private_job(broker, agent, submit):
    broker.configure("[broker]\nprivate_jobs = true")
    token = broker.client.create_token("bo").secret
    agent.write(submit("xyzzy", client=broker.client_as("ana")), "xyzzy\n")
    mine = submit("mine", client=broker.client_with(token), hold=True)
    boss = broker.client_as("boss", "admin")
    boss.hold(mine)
    boss.edit(mine, priority_delta=-4)
    async with open_cockpit(broker, size=(160, 50), token=token) as cockpit:
        await cockpit.wait_for_text("(private)", "only ana and admins", "held by the admin boss")
        await cockpit.press("enter")
        await cockpit.wait_for_text("started")
        assert "xyzzy" not in cockpit.text()
        await cockpit.press("escape", "j", "p")
        await cockpit.wait_for_text("Job 2 is held by the admin boss")
        await cockpit.press("enter")
        await cockpit.wait_for_text("by boss; priority_delta: 0 → -4")


async def test_an_admin_preempts_a_job_that_is_not_preemptible(broker, agent, submit):
    agent.running(submit("fixed", client=broker.client_as("ana")))
    async with open_cockpit(broker) as cockpit:
        await cockpit.press("P", "y")
        await cockpit.wait_for_text("Preempted job 1")


async def test_a_user_sets_a_notification_target_from_the_palette(broker):
    broker.configure('[limits]\nnotify_targets = ["json://127.0.0.1:9"]')
    token = broker.client.create_token("ana").secret
    async with open_cockpit(broker, token=token) as cockpit:
        await cockpit.press("ctrl+p")
        await cockpit.type("notify me")
        await cockpit.wait_for_text("Notify me when my jobs end")
        await cockpit.wait_for_no_text("Sort by")
        await cockpit.press("enter")
        await cockpit.wait_for_text("No notification URL is set")
        await cockpit.send_at_once("json://127.0.0.1", "enter")
        await cockpit.wait_for_text("allows only these")
        await cockpit.send_at_once(":9/ana", "enter")
        await cockpit.wait_for_text("A message goes to")
    assert broker.client_with(token).notify_target().url == "json://127.0.0.1:9/..."
