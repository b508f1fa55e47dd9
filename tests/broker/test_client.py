"""What the client makes of a broker that is away, or is not one."""

import socket
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

import gpudeck
from gpudeck import AsyncClient, Client, JobRequest, Refused, Unreachable


@contextmanager
def server(handle):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            while True:
                try:
                    connection = listener.accept()[0]
                except OSError:
                    return
                with connection:
                    handle(connection)

        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_every_export_loads():
    assert all(getattr(gpudeck, name) for name in gpudeck.__all__)


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]", b"SSH-2.0-OpenSSH\r\n\r\n"]
)
def test_another_program_on_the_port_is_named_as_such(answer):
    def handle(connection):
        connection.recv(9999)
        connection.sendall(answer)

    named = pytest.raises(Unreachable, match="Another program")
    with server(handle) as url, Client(url, "t") as client, named:
        client.workers()


def test_a_broker_that_is_down_and_a_wrong_token_each_get_a_sentence(broker):
    with pytest.raises(Refused, match="token is wrong") as refusal:
        broker.client_with("wrong").workers()
    assert refusal.value.status == 401
    broker.stop()
    with pytest.raises(Unreachable, match="check that it runs"):
        broker.client.workers()


def test_https_to_a_plain_broker_is_named_as_the_fault(broker):
    named = pytest.raises(Unreachable, match="write its URL with http://")
    with Client(broker.url.replace("http:", "https:"), "t") as client, named:
        client.workers()


def test_a_submit_whose_reply_is_lost_makes_one_job(broker):
    replies = []

    def read_json_message(source):
        message = b""
        while not message.endswith(b"}") and (more := source.recv(2**16)):
            message += more
        return message

    def lose_the_first_reply(near):
        with socket.create_connection(("127.0.0.1", urlsplit(broker.url).port)) as far:
            far.sendall(read_json_message(near))
            replies.append(read_json_message(far))
            if len(replies) > 1:
                near.sendall(replies[-1])

    with server(lose_the_first_reply) as url, Client(url, broker.token) as client:
        assert client.submit(JobRequest(cmd=["train"])).id == 1
    assert (len(replies), broker.client.jobs().total) == (2, 1)


async def test_both_clients_move_on_to_the_broker_that_answers(broker):
    with closing(socket.socket()) as dead:
        dead.bind(("127.0.0.1", 0))
        urls = f"http://127.0.0.1:{dead.getsockname()[1]},{broker.url}"
        with Client(urls, broker.token) as client:
            assert client.submit(JobRequest(cmd=["train"])).id == 1
        async with AsyncClient(urls, broker.token) as client:
            assert (await client.cancel(1)).state == "cancelled"
            assert client.url == broker.url


def test_a_bare_command_is_told_what_to_be_and_one_state_needs_no_list(broker):
    for call in (broker.client.submit, broker.client.submit_array, broker.client.preflight):
        with pytest.raises(TypeError, match="Give a JobRequest"):
            call(["echo", "hi"])
    broker.client.submit(JobRequest(cmd=["echo", "hi"]))
    assert broker.client.jobs(states=gpudeck.State.QUEUED).total == 1


def test_a_command_in_one_string_is_shown_how_to_be_a_list(broker):
    answer = broker.http.post("/submit", json={"cmd": "ls -l"})
    assert answer.status_code == 422 and 'like ["ls", "-l"]' in answer.json()["detail"]
