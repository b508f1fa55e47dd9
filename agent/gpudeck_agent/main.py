"""Puts the agent together and runs it."""

import gc
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import FrameType

from gpudeck.connection import Connection
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, private_folder
from gpudeck.units import GIB
from gpudeck_agent.executors.base import Containers, Executor
from gpudeck_agent.executors.containers.host import HostContainers
from gpudeck_agent.executors.local import LocalExecutor
from gpudeck_agent.executors.memory import MemoryLimits
from gpudeck_agent.files.cache import BlobCache
from gpudeck_agent.files.places import JobPlaces
from gpudeck_agent.files.stager import Stager
from gpudeck_agent.host import Host
from gpudeck_agent.identity import Identity, claim_identity, state_folder
from gpudeck_agent.link.brokers import Link
from gpudeck_agent.link.heart import Heart
from gpudeck_agent.loop import Loop
from gpudeck_agent.planning import Planner
from gpudeck_agent.preparation import Preparer
from gpudeck_agent.readings import lock_cards, open_cards
from gpudeck_agent.settings import AgentSettings
from gpudeck_agent.spool import Spool
from gpudeck_agent.threads import Doorbell, say
from gpudeck_agent.usage.following import Follower
from gpudeck_agent.usage.sampler import Cards, Sampler
from gpudeck_agent.usage.trees import Trees


class _Leave(BaseException):
    """Raised wherever the loop happens to be, which is no worse for it than being killed."""


def run_agent(
    home: Home,
    connection: Connection,
    *,
    name: str | None = None,
    cpus: float | None = None,
    tags: Sequence[str] = (),
    simulate_gpus: Sequence[float] | None = None,
    slurm: str | None = None,
) -> None:
    """Returns on SIGTERM, SIGINT or SIGHUP, and leaves its jobs running."""
    settings = AgentSettings.read(
        home, name=name, cpus=cpus, tags=list(tags), simulate_gpus=simulate_gpus
    )
    name = settings.name or AgentSettings.read(home, name=host_name()).name or ""
    # Neither a job nor anything else that the agent starts may inherit it.
    os.environ.pop("GPUDECK_TOKEN", None)
    folder = state_folder(home, name)
    identity = claim_identity(folder, name)
    with suppress(_Leave), ExitStack() as held:
        _leave_on_signals()
        executor = _executor(home, name, settings, slurm or settings.slurm.partition)
        held.callback(executor.close)
        loop = _assemble(identity, Link(connection), settings, executor, folder, held)
        gc.freeze()
        loop.run()
    say("The agent has stopped; its jobs go on.")


def _executor(home: Home, name: str, settings: AgentSettings, partition: str | None) -> Executor:
    if not partition:
        return LocalExecutor(state_folder(home, name), os.environ, MemoryLimits(os.environ))
    from gpudeck_agent.executors.slurm.executor import SlurmExecutor

    return SlurmExecutor(partition, settings.slurm, home, name)


def _assemble(
    identity: Identity,
    link: Link,
    settings: AgentSettings,
    executor: Executor,
    folder: Path,
    held: ExitStack,
) -> Loop:
    doorbell = Doorbell(folder / "doorbell")
    spool = Spool(executor.root, remote=executor.remote)
    places = JobPlaces(executor.root, settings)
    cache = BlobCache(folder / "cache", settings.cache_gb * GIB)
    containers: Containers | None = None if executor.remote else HostContainers(settings.containers)
    trees, follower = Trees(containers), Follower(spool.running, places)
    cards = None if executor.remote else _cards(identity["host"], settings, link, trees, held)
    sampler = Sampler(spool, cards, trees, follower, cache)
    planner = Planner(places, _tmp_root(settings), doorbell.path, sampler.cards)
    preparer = Preparer(planner, Stager(link, cache, places), containers)
    loop = Loop(identity, link, spool, executor, preparer, places, doorbell)
    loop.recover()

    host = Host(identity, settings, executor, containers, sampler)
    heart = Heart(link, host.heartbeat, loop.post_joined, must_stay=bool(spool.attempts))
    loop.on_failure.append(heart.hurry)
    if isinstance(executor, LocalExecutor):
        loop.on_tick.append(partial(executor.tick, spool.attempts))
    for work in (sampler.run, heart.run, follower.run):
        doorbell.keep_running(work)
    doorbell.keep_running(partial(places.expire_for_ever, spool.job_keys))
    return loop


def _cards(name: str, settings: AgentSettings, link: Link, trees: Trees, held: ExitStack) -> Cards:
    source = open_cards(settings.simulate_gpus, os.environ, name=name, job_pids=trees.all_pids)
    held.enter_context(closing(source))
    locks = lock_cards(source.read().cards, ",".join(link.connection.urls))
    return Cards(source, held.enter_context(closing(locks)))


def _tmp_root(settings: AgentSettings) -> str:
    if not settings.tmp_dir:
        usual = os.environ.get("TMPDIR", "")
        return usual.rstrip("/") if os.path.isabs(usual) and os.access(usual, os.W_OK) else "/tmp"
    chosen = private_folder(Path(settings.tmp_dir).expanduser().absolute())
    if not os.access(chosen, os.W_OK):
        raise GpudeckError(f"Cannot write to {chosen}; set another tmp_dir in [agent].")
    return str(chosen)


def _leave_on_signals() -> None:
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def leave(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise _Leave

    for number in numbers:
        # `nohup` asks for SIGHUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, leave)
