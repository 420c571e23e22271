"""Connections that never log in take little memory, and keep no client out."""

import base64
import contextlib
import resource
import select
import socket
import ssl
import struct
import time
from pathlib import Path

import pika
import pytest
import trustme
from pika import spec

from management import EVERYTHING, Api
from server import ANY_PORT
from waiting import until
from wire import PROTOCOL_HEADER, Wire

pytestmark = pytest.mark.time_limit(60)

GROWTH_MAX = 32 << 20  # the budget of 16 MiB, and the allocator's gaps
ENTRY_S = 8  # longest wait behind a crowd; its own time limit of 10 s must not be what makes room
HALF_A_FRAME = PROTOCOL_HEADER + struct.pack(">BHI", 1, 0, 120_000) + bytes(100_000)
HALF_A_HEAD = b"GET /api/overview HTTP/1.1\r\nCookie: " + b"c" * 60_000
# Four records of a ClientHello that announces more than they hold.
HALF_A_HELLO = b"".join(b"\x16\x03\x03\x3a\x98" + start.ljust(15_000) for start in (b"\x01\x00\xfa\x00", b"", b"", b""))
UNFINISHED = {"listen": HALF_A_FRAME, "tls_listen": HALF_A_HELLO, "http": HALF_A_HEAD, "https": HALF_A_HELLO}


class Ports(contextlib.ExitStack):
    """A broker with all four kinds of port, and the sockets that a case has left open on it."""

    def __init__(self, server, folder):
        super().__init__()
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "own.pem")
        authority.cert_pem.write_to_path(trusted := folder / "authority.pem")
        self.trusted, self.context = str(trusted), ssl.create_default_context(cafile=trusted)
        server.flags = ["--memory-limit", "128MiB", "--tls-cert", pem, "--tls-key", pem]
        server.flags += ["--tls-listen", ANY_PORT, "--https", ANY_PORT]
        self.server = server.start()

    def memory(self, field):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) << 10

    def flood(self, port, data, count):
        host, number = self.server.ready[port].split(":")
        crowd = [self.enter_context(socket.create_connection((host, int(number)))) for _ in range(count)]
        for sock in crowd:
            with contextlib.suppress(ConnectionError):  # the broker drops some at once
                sock.sendall(data)
        return crowd

    def log_in(self, port, login=("guest", "guest")):
        """Gives a function that fails unless the connection still works."""
        if port.startswith("http"):
            api = Api(f"{port}://{self.server.ready[port]}", login, verify=self.trusted)
            assert api.get("whoami")["name"] == login[0]
            return lambda: api.get("whoami")
        wire = Wire(pika.URLParameters(f"amqp://{':'.join(login)}@{self.server.ready[port]}/%2F"), handshake=False)
        self.callback(lambda: wire.sock.close())
        if port == "tls_listen":
            wire.sock.settimeout(ENTRY_S)
            wire.sock = self.context.wrap_socket(wire.sock, server_hostname="127.0.0.1")
        wire.outgoing += PROTOCOL_HEADER
        assert wire.poll(ENTRY_S).is_a(spec.Connection.Start)
        wire.start_ok()
        assert wire.poll(ENTRY_S).is_a(spec.Connection.Tune)
        wire.tune_and_open()
        return wire.barrier


@pytest.fixture
def ports(new_server, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with Ports(new_server(shards=3), tmp_path) as instance:
        yield instance


def count_answered(crowd):
    poll = select.poll()
    for sock in crowd:
        poll.register(sock, select.POLLIN)
    return len(poll.poll(0))


@pytest.mark.parametrize("port", UNFINISHED)
def test_crowds_that_send_much_or_little_are_bounded_and_clients_get_in(ports, port):
    data = UNFINISHED[port]
    use_earlier = ports.log_in(port)
    before = ports.memory("VmRSS")
    ports.flood(port, data, 900)
    ports.log_in(port)
    ports.flood(port, data[:1], 1600 if port == "listen" else 600)
    ports.log_in(port)
    use_earlier()
    assert ports.memory("VmHWM") - before < GROWTH_MAX
    assert "this has sent the most" in ports.server.output


def test_silent_clients_take_no_room_and_can_log_in_later(ports):
    params = pika.URLParameters(ports.server.url)
    crowd = [Wire(params, handshake=False) for _ in range(2000)]
    for wire in crowd:
        ports.enter_context(wire.sock)
    ports.log_in("listen")
    for wire in crowd[0], crowd[-1]:
        wire.log_in()
    assert "closing connection" not in ports.server.output


def test_oldest_slow_client_finishes_while_later_ones_make_room(ports):
    wire = Wire(pika.URLParameters(ports.server.url), handshake=False)
    ports.enter_context(wire.sock)
    wire.log_in()
    crowd = ports.flood("listen", PROTOCOL_HEADER[:1], 1700)
    # These get no answer, other than being dropped.
    until(lambda: count_answered(crowd) > 100, ENTRY_S)
    wire.tune_and_open()


def test_wait_for_room_does_not_use_up_the_time_for_the_handshake(ports):
    for sock in ports.flood("listen", b"", 3900):
        sock.sendall(PROTOCOL_HEADER[:1])
    wire = Wire(pika.URLParameters(ports.server.url), handshake=False)
    ports.enter_context(wire.sock)
    wire.expect_silence()
    asked_at = time.monotonic()
    wire.outgoing += PROTOCOL_HEADER
    assert wire.poll(ENTRY_S).is_a(spec.Connection.Start)
    # Over 10 s in all, if the wait took its usual 3 s, but well under that since the wait ended.
    wire.expect_silence(min(asked_at + 10.2 - time.monotonic(), 8))
    wire.start_ok()
    wire.expect(spec.Connection.Tune)


def wrong_login(port, password):
    if port == "http":
        return b"GET /api/whoami HTTP/1.1\r\nAuthorization: Basic %s\r\n\r\n" % base64.b64encode(b"guest:" + password)
    method = spec.Connection.StartOk({}, "PLAIN", b"\0guest\0" + password, "en_US")
    payload = struct.pack(">I", method.INDEX) + b"".join(method.encode())
    return struct.pack(">BHI", 1, 0, len(payload)) + payload + b"\xce"


@pytest.mark.parametrize("port", ["listen", "http"])
def test_passwords_that_wait_for_a_hash_are_bounded_and_hold_up_no_other_user(ports, port):
    api = Api(ports.server.http_url)
    api.put("users/app", {"password": "secret", "tags": "management"})
    api.put("permissions/%2F/app", EVERYTHING)
    # The peak so far has the memory of one hash.
    before, greeting = ports.memory("VmHWM"), PROTOCOL_HEADER if port == "listen" else b""

    crowd = ports.flood(port, greeting, 300)
    for sock in crowd:
        if greeting:
            sock.recv(4096)
    for sock in crowd:
        sock.sendall(wrong_login(port, b"wrong"))
    ports.log_in(port, ("app", "secret"))
    assert count_answered(crowd) < len(crowd) / 2

    ports.flood(port, greeting + wrong_login(port, bytes(100_000 if greeting else 45_000)), 600)
    ports.log_in(port)
    # The hash of a login takes its memory on another thread than that of a new password.
    assert ports.memory("VmHWM") - before < GROWTH_MAX + (19 << 20)
