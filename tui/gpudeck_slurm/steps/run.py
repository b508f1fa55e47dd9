"""Runs a step: starts a runner on each of its hosts, and relays input, output and signals.

The runner on srun's own host is a child process. A tunnel starts each of the others, which then
calls back over TCP, so that a restart of the broker or of an agent leaves the tasks alone. The
agent's supervisor/step.py is the runner, and has the protocol.
"""

import asyncio
import hmac
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from threading import Event, Thread

from gpudeck.errors import GpudeckError, Unreachable
from gpudeck.models.tunnel import CHUNK_BYTES, MESSAGE_BYTES, Frame
from gpudeck_slurm.job_options import Options
from gpudeck_slurm.messages import print_error, print_warnings
from gpudeck_slurm.option_values import parse_index, parse_time_limit
from gpudeck_slurm.steps.orders import LINK, Order, StepOrders
from gpudeck_slurm.steps.plan import JobAllocation

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_START_RUNNER = ("/bin/sh", "-c", 'eval "exec $GPUDECK_STEP_RUNNER"')
# From TERM to KILL, when srun itself stops the tasks.
_GRACE_S = 30
_CALL_BACK_S = 30
_RETRY_S = 1
_TUNNELS_AT_ONCE = 16
_LONGEST_LINE = 2**16


class _Link:
    """The connection to one host's runner."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.is_open = True
        self.took_input = Event()

    def send(self, kind: Frame, payload: bytes = b"") -> None:
        if self.is_open:
            self._writer.write((len(payload) + 1).to_bytes(4) + bytes([kind]) + payload)

    async def receive(self, most_bytes: int = MESSAGE_BYTES) -> tuple[int, bytes] | None:
        """Return the next frame's kind and payload, or None once the runner has gone."""
        with suppress(OSError, EOFError):
            length = int.from_bytes(await self._reader.readexactly(4))
            if 0 < length <= most_bytes:
                frame = await self._reader.readexactly(length)
                return frame[0], frame[1:]
        return None

    def close(self) -> None:
        self.is_open = False
        self.took_input.set()
        self._writer.close()


class _Output:
    """Writes the tasks' output in whole lines, so that lines of different tasks do not mix."""

    def __init__(self, options: Options, task_count: int) -> None:
        self._label_width = len(str(task_count - 1)) if "label" in options else 0
        self._holds_lines = "label" in options or ("unbuffered" not in options and task_count > 1)
        self._unfinished: dict[tuple[int, int], bytes] = {}

    def add(self, fd: int, task_id: int, data: bytes) -> None:
        data = self._unfinished.pop((fd, task_id), b"") + data
        if self._holds_lines and len(data) < _LONGEST_LINE + CHUNK_BYTES:
            # A progress bar ends its lines with a carriage return.
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            data, self._unfinished[fd, task_id] = data[:end], data[end:]
        self._write(fd, task_id, data)

    def finish(self, task_id: int) -> None:
        for fd in (1, 2):
            rest = self._unfinished.pop((fd, task_id), b"")
            self._write(fd, task_id, rest + b"\n" if rest and self._label_width else rest)

    def _write(self, fd: int, task_id: int, data: bytes) -> None:
        if self._label_width:
            label = b"%*d: " % (self._label_width, task_id)
            data = b"".join(label + line for line in data.splitlines(keepends=True))
        stream = (sys.stdout if fd == 1 else sys.stderr).buffer
        stream.write(data)
        stream.flush()


class StepRun:
    """One step, from the start of its runners until its last task has exited."""

    def __init__(self, job: JobAllocation, orders: StepOrders, options: Options) -> None:
        self._job = job
        self._orders = orders.by_host
        self._task_count = sum(len(order["tasks"]) for order in self._orders.values())
        self._output = _Output(options, self._task_count)
        self._limit_s = options.read("time", parse_time_limit)
        self._wait_for_rest_s = options.read("wait", parse_index)
        self._stops_on_failure = options.get("kill-on-bad-exit", "0") != "0"
        self._links: dict[str, _Link] = {}
        self._calls: dict[str, asyncio.Future[_Link]] = {}
        """The connection that each remote runner is expected to open, by the runner's secret."""
        self._codes: dict[int, int] = {}
        self._has_started = False
        self._is_stopping = False
        self._ended_by = 0

    async def run(self) -> int:
        """Run the step, and return the highest exit code of its tasks."""
        loop = asyncio.get_running_loop()
        connecting = asyncio.ensure_future(self._connect_all())
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, self._on_signal, number, connecting)
        try:
            await connecting
        except asyncio.CancelledError:
            return 128 + self._ended_by
        # No task starts until every host is ready, or the first would wait for the others in vain.
        self._has_started = True
        for host, link in self._links.items():
            is_local = host == self._job.own_host
            link.send(Frame.REQUEST, json.dumps(self._orders[host]).encode() if is_local else b"")
        if self._limit_s:
            loop.call_later(self._limit_s, self._stop, "The step has reached its time limit.")
        self._forward_input(loop)
        await asyncio.gather(*map(self._serve, self._links))
        return max(self._codes.values())

    # Starting the runners

    async def _connect_all(self) -> None:
        own_host = self._job.own_host
        remote = [host for host in self._orders if host != own_host]
        if own_host in self._orders:
            self._links[own_host] = await _start_local_runner()
        if not remote:
            return
        address = self._job.address_of(own_host)
        listener = _listen(address)
        server = await asyncio.start_server(self._answer_call, sock=listener)
        callback = {"address": address, "port": listener.getsockname()[1]}
        tunnels = asyncio.Semaphore(_TUNNELS_AT_ONCE)
        try:
            await asyncio.gather(*(self._connect(host, callback, tunnels) for host in remote))
        finally:
            server.close()

    async def _connect(self, host: str, callback: Order, tunnels: asyncio.Semaphore) -> None:
        """Start the runner on another host, waiting for as long as the broker is away."""
        has_warned = False
        while True:
            # A new secret for each try: the runner of an earlier one may yet call.
            secret = secrets.token_hex(32)
            call = self._calls[secret] = asyncio.get_running_loop().create_future()
            try:
                async with tunnels:
                    await self._start_remote_runner(host, callback | {"secret": secret})
                self._links[host] = await asyncio.wait_for(call, _CALL_BACK_S)
                return
            except Unreachable as outage:
                if call.done():
                    call.result().close()
                if not has_warned:
                    print_warnings("srun", [f"{outage} Trying again."])
                has_warned = True
            except TimeoutError:
                raise GpudeckError(f"{host}: the tasks' runner did not call back.") from None
            finally:
                del self._calls[secret]
            await asyncio.sleep(_RETRY_S)

    async def _start_remote_runner(self, host: str, callback: Order) -> None:
        from gpudeck.client.tunnel import OutputBuffer, run_in_job
        from gpudeck.connection import Connection

        output = OutputBuffer()

        async def order() -> AsyncIterator[bytes]:
            yield json.dumps(self._orders[host] | callback).encode()

        job, rank = self._job.job_id, self._job.hosts.index(host)
        if await run_in_job(
            Connection.find(),
            job,
            _START_RUNNER,
            stdin=order(),
            rank=rank,
            stdout=output,
            stderr=output,
        ):
            raise GpudeckError(f"{host}: {output.text.strip()}")

    async def _answer_call(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Accept a runner that knows one of the secrets, and hang up on any other caller."""
        link = _Link(reader, writer)
        with suppress(TimeoutError, asyncio.CancelledError):
            frame = await asyncio.wait_for(link.receive(most_bytes=256), _CALL_BACK_S)
            for secret, call in self._calls.items():
                if frame and hmac.compare_digest(frame[1], secret.encode()) and not call.done():
                    call.set_result(link)
                    return
        link.close()

    # While the tasks run

    async def _serve(self, host: str) -> None:
        link = self._links[host]
        while frame := await link.receive():
            kind, payload = frame
            if kind in (Frame.DATA, Frame.STDERR):
                fd = 1 if kind == Frame.DATA else 2
                self._output.add(fd, int.from_bytes(payload[:4]), payload[4:])
            elif kind == Frame.OFFSET:
                link.took_input.set()
            elif kind == Frame.EXIT:
                end = json.loads(payload)
                self._on_exit(host, end["task"], end["code"])
        link.close()
        lost = [task["id"] for task in self._orders[host]["tasks"] if task["id"] not in self._codes]
        for task_id in lost:
            self._output.finish(task_id)
            self._codes[task_id] = 1
        if lost:
            self._stop(f"{host}: the connection to its tasks was lost.")

    def _on_exit(self, host: str, task_id: int, code: int) -> None:
        self._output.finish(task_id)
        if self._wait_for_rest_s and not self._codes:
            why = f"The first task exited {self._wait_for_rest_s} s ago; stopping the others."
            asyncio.get_running_loop().call_later(self._wait_for_rest_s, self._stop, why)
        self._codes[task_id] = code if code >= 0 else 128 - code
        if code:
            how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            print_error("srun", f"{host}: task {task_id}: {how}")
            if self._stops_on_failure and len(self._codes) < self._task_count:
                self._stop("A task has failed; stopping the others.")

    def _on_signal(self, number: signal.Signals, connecting: asyncio.Future[None]) -> None:
        if self._has_started:
            self._signal_tasks(number.name.removeprefix("SIG"))
        elif number in _ENDING:
            self._ended_by = number
            connecting.cancel()

    def _stop(self, why: str) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            print_error("srun", why)
            self._signal_tasks("TERM")
            asyncio.get_running_loop().call_later(_GRACE_S, self._signal_tasks, "KILL")

    def _signal_tasks(self, name: str) -> None:
        for link in self._links.values():
            link.send(Frame.SIGNAL, name.encode())

    def _forward_input(self, loop: asyncio.AbstractEventLoop) -> None:
        """Copy standard input to the tasks that read it, at the pace of the slowest.

        A thread reads it, since an event loop cannot wait for a file.
        """
        links = [
            self._links[host]
            for host, order in self._orders.items()
            if any(task["streams"][0] == LINK for task in order["tasks"])
        ]

        def copy() -> None:
            with suppress(RuntimeError):  # the loop has closed
                with suppress(OSError):
                    while data := os.read(0, CHUNK_BYTES):
                        for link in links:
                            link.took_input.clear()
                            loop.call_soon_threadsafe(link.send, Frame.DATA, data)
                        for link in (each for each in links if each.is_open):
                            link.took_input.wait()
                for link in links:
                    loop.call_soon_threadsafe(link.send, Frame.EOF)

        if links:
            Thread(target=copy, name="stdin", daemon=True).start()


def _listen(address: str) -> socket.socket:
    """Open a port on the address by which the job's other hosts know this one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # An address that no interface has is translated on the way here.
    own = address if "GPUDECK_NODE_INTERFACE" in os.environ else ""
    try:
        return socket.create_server((own, 0), family=family)
    except OSError as error:
        raise GpudeckError(f"Cannot listen for the other nodes: {error.strerror}.") from None


async def _start_local_runner() -> _Link:
    """Start the runner as a child in a separate session, so that Ctrl+C comes only through srun."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [*shlex.split(os.environ["GPUDECK_STEP_RUNNER"]), str(theirs.fileno())]
        try:
            runner = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        except OSError as error:
            raise GpudeckError(f"Cannot start the tasks: {error}.") from None
    runner.returncode = 0  # the link says when it has ended
    return _Link(*await asyncio.open_connection(sock=ours))
