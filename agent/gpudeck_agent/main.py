"""The agent's entry point: reads the settings, puts the parts together and runs the loop."""

import fcntl
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import FrameType

from gpudeck import limits
from gpudeck.connection import CA_CERT_VARIABLE, Connection, read_certificates
from gpudeck.errors import GpudeckError
from gpudeck.home import Home, host_name, private_folder, write_private
from gpudeck.units import GIB
from gpudeck_agent import open_files, root_setup
from gpudeck_agent.agent import ReconcileLoop
from gpudeck_agent.attempts import AttemptStore
from gpudeck_agent.broker_client import BrokerClient
from gpudeck_agent.card_inspection import CardInspector
from gpudeck_agent.executors.base import Containers, Executor
from gpudeck_agent.executors.confinement import Confinement
from gpudeck_agent.executors.containers import HostContainers, OwnersContainers
from gpudeck_agent.executors.local import LocalExecutor
from gpudeck_agent.executors.memory_limits import MemoryLimits
from gpudeck_agent.gpus import lock_cards, open_cards
from gpudeck_agent.gpus.health import WatchedCards
from gpudeck_agent.job_storage import JobStorage
from gpudeck_agent.monitoring import (
    HostMonitor,
    LockedCards,
    ProcessUsage,
    UsageSampler,
)
from gpudeck_agent.network import HostNetwork
from gpudeck_agent.output_follower import OutputFollower
from gpudeck_agent.owners import run_jobs_as_their_owners
from gpudeck_agent.planning import Planner, Preparer
from gpudeck_agent.senders import HeartbeatSender
from gpudeck_agent.settings import AgentIdentity, AgentSettings
from gpudeck_agent.staging import BlobCache, Stager
from gpudeck_agent.supervisor.system import boot_id
from gpudeck_agent.threads import WakeupPipe, log_message

# While one thread parses a flood of output, every other waits this long after each system call.
# Python's default of 5 ms would slow the upload of that same output to a fifth.
_THREAD_SWITCH_S = 0.0005


class _Shutdown(BaseException):
    """Ends the agent on a signal, wherever the loop is: the loop is safe to kill at any moment."""


def run_agent(
    home: Home,
    connection: Connection,
    *,
    name: str | None = None,
    cpus: float | None = None,
    tags: Sequence[str] = (),
    simulate_gpus: Sequence[float] | None = None,
    slurm: str | None = None,
    run_as_owner: bool = False,
) -> None:
    """Run the agent until SIGTERM, SIGINT or SIGHUP, and leave its jobs running.

    The keyword arguments are the command's flags, which override [agent] in the config file.
    """
    settings = AgentSettings.read(
        home,
        name=name,
        cpus=cpus,
        tags=list(tags),
        simulate_gpus=simulate_gpus,
        run_as_owner=run_as_owner,
    )
    name = settings.name or AgentSettings.read(home, name=host_name()).name or ""
    # Neither a job nor anything else that the agent starts may inherit the token.
    os.environ.pop("GPUDECK_TOKEN", None)
    open_files.raise_limit()
    partition = slurm or settings.slurm.partition
    confinement = _set_up_accounts(home, settings, uses_slurm=bool(partition))
    folder = state_folder(home, name)
    identity = claim_identity(folder, name)
    with suppress(_Shutdown), ExitStack() as resources:
        _shut_down_on_signals()
        executor = _create_executor(home, name, settings, partition, confinement)
        resources.callback(executor.close)
        loop = _start_components(
            identity, BrokerClient(connection), settings, executor, confinement, folder, resources
        )
        gc.freeze()
        sys.setswitchinterval(_THREAD_SWITCH_S)
        loop.run()
    log_message("The agent has stopped; its jobs keep running.")


def _set_up_accounts(
    home: Home, settings: AgentSettings, *, uses_slurm: bool
) -> Confinement | None:
    """Turn on `run_as_owner` if it is set, and return what confines jobs in that mode."""
    if not settings.run_as_owner:
        if settings.confine_gpus:
            raise GpudeckError("confine_gpus needs run_as_owner; set both in [agent], or neither.")
        return None
    root_setup.check_root_agent(home, settings, uses_slurm=uses_slurm)
    run_jobs_as_their_owners()
    return Confinement(confine_gpus=settings.confine_gpus)


def _memory_limits(confinement: Confinement | None) -> MemoryLimits | None:
    """Return the means of limiting memory, or None if each job's system scope does so."""
    if not confinement:
        return MemoryLimits(os.environ)
    if confinement.limits_memory:
        return None
    # Root's own systemd session is of no use to other accounts, and a process has only one cgroup.
    return MemoryLimits({}, may_use_cgroups=not confinement.confine_gpus)


def _create_executor(
    home: Home,
    name: str,
    settings: AgentSettings,
    partition: str | None,
    confinement: Confinement | None,
) -> Executor:
    if not partition:
        return LocalExecutor(state_folder(home, name), os.environ, _memory_limits(confinement))
    from gpudeck_agent.executors.slurm.executor import SlurmExecutor

    return SlurmExecutor(partition, settings.slurm, home, name)


def _start_components(
    identity: AgentIdentity,
    client: BrokerClient,
    settings: AgentSettings,
    executor: Executor,
    confinement: Confinement | None,
    folder: Path,
    resources: ExitStack,
) -> ReconcileLoop:
    """Build the agent's parts, recover earlier attempts, and start the background threads."""
    # Running supervisors, of earlier releases too, know the pipe by this name.
    wakeups = WakeupPipe(folder / "doorbell")
    store = AttemptStore(executor.root, remote=executor.remote)
    as_owner = settings.run_as_owner
    jobs_root = root_setup.make_jobs_root(settings, identity["host"]) if as_owner else executor.root
    storage = JobStorage(jobs_root, settings)
    cache = BlobCache(folder / "cache", settings.cache_gb * GIB)
    containers: Containers | None = None
    if not executor.remote:
        containers = (OwnersContainers if as_owner else HostContainers)(settings.containers)
    process_usage = ProcessUsage(containers)
    follower = OutputFollower(store.all, storage)
    cards = (
        None
        if executor.remote
        else _open_locked_cards(
            identity["host"], settings, folder, client, process_usage, resources
        )
    )
    sampler = UsageSampler(store, cards, process_usage, follower, cache)
    planner = Planner(
        storage,
        _tmp_root(settings),
        wakeups.path,
        sampler.cards,
        _broker_env(client.connection),
        confinement,
    )
    network = (
        None if executor.remote else HostNetwork(identity["host"], settings.address, client.urls)
    )
    preparer = Preparer(planner, Stager(client, cache), containers, client, network)
    inspector = cards and CardInspector(
        identity["host"], store, cards.source, sampler.fresh_cards, settings.health_check
    )
    loop = ReconcileLoop(
        identity, client, store, executor, preparer, inspector, storage, follower, wakeups
    )
    loop.recover()

    host = HostMonitor(identity, settings, executor, containers, sampler, follower, network)
    heartbeats = HeartbeatSender(
        client, host.heartbeat, loop.post_joined, survives_refusal=bool(store.attempts)
    )
    heartbeats.on_welcome.append(lambda welcome: storage.keep(welcome.keep))
    loop.on_failure.append(heartbeats.send_soon)
    if inspector:
        inspector.tell_broker = heartbeats.send_and_wait
        heartbeats.on_welcome.append(inspector.watched.follow)
    heartbeats.on_welcome.append(follower.on_welcome)
    if isinstance(executor, LocalExecutor):
        loop.on_tick.append(partial(executor.tick, store.attempts))
    for work in (sampler.run, heartbeats.run, follower.run):
        wakeups.keep_running(work)
    wakeups.keep_running(partial(storage.run_expiry, store.job_keys))
    return loop


def _open_locked_cards(
    name: str,
    settings: AgentSettings,
    folder: Path,
    client: BrokerClient,
    process_usage: ProcessUsage,
    resources: ExitStack,
) -> LockedCards:
    """Open this host's GPUs, and lock them against other agents."""
    cards = open_cards(
        settings.simulate_gpus,
        os.environ,
        vendor=settings.gpu_vendor,
        name=name,
        job_pids=process_usage.all_pids,
    )
    source = WatchedCards(cards, folder / "card-faults.json", boot_id())
    resources.enter_context(closing(source))
    locks = lock_cards(
        source.read().cards, ",".join(client.urls), overrides_users=settings.run_as_owner
    )
    return LockedCards(source, resources.enter_context(closing(locks)))


def _tmp_root(settings: AgentSettings) -> str:
    """Return the folder in which each job's private TMPDIR is made."""
    if settings.run_as_owner:
        return root_setup.make_tmp_root(settings)
    if not settings.tmp_dir:
        usual = os.environ.get("TMPDIR", "")
        return usual.rstrip("/") if os.path.isabs(usual) and os.access(usual, os.W_OK) else "/tmp"
    chosen = private_folder(Path(settings.tmp_dir).expanduser().absolute())
    if not os.access(chosen, os.W_OK):
        raise GpudeckError(f"Cannot write to {chosen}; set another tmp_dir in [agent].")
    return str(chosen)


def _shut_down_on_signals() -> None:
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def shut_down(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise _Shutdown

    for number in numbers:
        # `nohup` asks for SIGHUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, shut_down)


def state_folder(home: Home, name: str) -> Path:
    """Return the folder that holds the id, cache and attempts of the agent with this name."""
    return home.state_dir / "agents" / name


def claim_identity(folder: Path, name: str) -> AgentIdentity:
    """Lock an agent's state folder for the life of this process, and return its identity."""
    id_file = private_folder(folder) / "id"
    try:
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (id_file.exists() and id_file.read_bytes().strip().isalnum()):
            write_private(id_file, _random_id())
        return AgentIdentity(host=name, agent_id=id_file.read_text().strip(), instance=_random_id())
    except BlockingIOError:
        raise GpudeckError(
            f"An agent named {name!r} already runs from {folder}; stop it first, or give this one "
            "another name with --name."
        ) from None
    except OSError as error:
        raise GpudeckError(
            f"Cannot write to {folder} ({error.strerror}); free some space, or set GPUDECK_HOME."
        ) from None


def _random_id() -> str:
    return os.urandom(12).hex()


def _broker_env(connection: Connection) -> dict[str, str]:
    """Return the variables by which a job finds the broker and trusts its certificate."""
    env = {"GPUDECK_URL": ",".join(connection.urls)}
    uses_tls = any(url.startswith("https") for url in connection.urls)
    certificates = read_certificates(connection) if uses_tls else None
    if certificates and len(certificates) < limits.ARGUMENT_BYTES // 2:
        env[CA_CERT_VARIABLE] = certificates
    elif certificates and connection.ca_file:  # a system's whole bundle fits in no variable
        env["GPUDECK_CA_FILE"] = os.path.abspath(os.path.expanduser(connection.ca_file))
    return env
