import asyncio

from gpudeck.models.agent import Probe, ProbeResult
from gpudeck_broker.service.agent_requests import Prober
from gpudeck_broker.service.wakeups import Wakeups


async def test_a_large_fleet_is_asked_in_waves_and_every_answer_counts():
    wakeups = Wakeups()
    probes = Prober(wakeups)
    hosts = [f"gpu{n}" for n in range(120)]
    open_at_once = []

    async def agent(host):
        await wakeups.wait(30, ("host", host))
        [probe] = probes.take_due(host)
        open_at_once.append(host)
        await asyncio.sleep(0)
        assert len(open_at_once) <= 50
        probes.accept_results(host, [ProbeResult(id=probe.id, program_found=True)])
        open_at_once.remove(host)

    async def ask():
        return await probes.ask([(Probe(id="", cmd=["train"]), hosts)], timeout_s=30)

    *_, answers = await asyncio.gather(*map(agent, hosts), ask())
    assert list(answers) == hosts
