"""The PROXY protocol. The proxy is a socket that is bound to an address of its own on loopback."""

import base64
import contextlib
import ipaddress
import select
import socket
import ssl
import struct

import pika
import pytest
import trustme
from pika import spec

from accounts import definitions_flags, password_of, permission, user
from management import Api
from server import Server
from waiting import HANG_UP_S, WAIT_S, until
from wire import PROTOCOL_HEADER, Wire, join_address

PROXY, STRANGER = "127.0.9.2", "127.0.10.2"
CLIENT, CLIENT_6, FRONT = ("192.0.2.7", 4000), ("2001:db8::7", 4000), 5000
SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"
NO_OPERATION = b"\x04"  # the type of an extension that only takes room
PORTS = "listen", "tls_listen", "http", "https"

pytestmark = pytest.mark.usefixtures("case_limit")


def front_of(host):
    return "2001:db8::1" if ":" in host else "192.0.2.1"


def line(host, port):
    return f"PROXY TCP{6 if ':' in host else 4} {host} {front_of(host)} {port} {FRONT}\r\n".encode()


def binary(host, port, command=0x21, padding=0):
    ends = b"".join(ipaddress.ip_address(end).packed for end in (host, front_of(host)))
    rest = ends + struct.pack(">HH", port, FRONT) + NO_OPERATION + struct.pack(">H", padding) + bytes(padding)
    return SIGNATURE + struct.pack(">BBH", command, 0x21 if ":" in host else 0x11, len(rest)) + rest


class Balancer(contextlib.ExitStack):
    """Connects to a broker as a proxy would."""

    def __init__(self, server, authority):
        super().__init__()
        self.server = server
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(self.tls)

    def socket(self, port, source=PROXY):
        host, _, number = self.server.ready[port].rpartition(":")
        sock = self.enter_context(socket.create_connection((host, int(number)), WAIT_S, (source, 0)))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def relay(self, port, header, source=PROXY):
        sock = self.socket(port, source)
        sock.sendall(header)
        if port in ("tls_listen", "https"):
            return self.enter_context(self.tls.wrap_socket(sock, server_hostname="127.0.0.1"))
        return sock

    def wire(self, sock, name):
        params = pika.URLParameters(self.server.url)
        params.credentials = pika.PlainCredentials(name, password_of(name))
        wire = Wire(params, handshake=False)
        wire.sock.close()
        wire.sock = sock
        return wire

    def admits_guest(self, port, header):
        if port in ("http", "https"):
            statuses = {self.status(port, header, "/api/whoami", "guest"), self.status(port, header, "/metrics")}
            assert statuses in ({200}, {401})
            return statuses == {200}
        wire = self.wire(self.relay(port, header), "guest")
        wire.greet()
        wire.start_ok()
        answer = wire.poll(HANG_UP_S).method
        assert isinstance(answer, spec.Connection.Tune) or answer.reply_code == 403
        return isinstance(answer, spec.Connection.Tune)

    def status(self, port, header, path, name=None, source=PROXY):
        login = name and base64.b64encode(f"{name}:{password_of(name)}".encode()).decode()
        authorization = f"Authorization: Basic {login}\r\n" if name else ""
        sock = self.relay(port, header, source)
        sock.settimeout(HANG_UP_S)
        sock.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{authorization}\r\n".encode())
        with sock.makefile("rb") as answer:
            return int(answer.readline().split()[1])

    def cause_of_end(self, sock, seconds=HANG_UP_S):
        """The broker must close the socket without a byte, and log why."""
        peer = join_address(*sock.getsockname())
        sock.settimeout(seconds)
        with contextlib.suppress(ConnectionResetError):
            assert sock.recv(1) == b""
        return self.server.wait_for_log(peer=peer)["cause"]


@pytest.fixture(scope="module")
def server_and_authority(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("proxied"), trustme.CA()
    own = folder / "own.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    users = [user("guest", "administrator"), user("app", "monitoring")]
    flags = definitions_flags(folder, {"users": users, "permissions": [permission(it["name"], "/") for it in users]})
    flags += ["--tls-listen", "127.0.0.1:0", "--https", "127.0.0.1:0", "--tls-cert", own, "--tls-key", own]
    server = Server(folder / "data", 2, flags=[*flags, "--proxy-protocol-from", "::1, 127.0.9.0/24"]).start()
    yield server, authority
    server.stop()


@pytest.fixture
def balancer(server_and_authority):
    with Balancer(*server_and_authority) as instance:
        yield instance
    instance.server.check_alive()


@pytest.mark.parametrize("port", ["listen", "tls_listen"])
def test_the_api_and_the_log_name_the_real_client(balancer, port):
    api = Api(balancer.server.http_url)
    for number, (header, (host, _)) in enumerate((it, at) for it in (line, binary) for at in (CLIENT, CLIENT_6)):
        number += 1000 * len(port)
        wire = balancer.wire(balancer.relay(port, header(host, number)), "app")
        wire.log_in()
        wire.tune_and_open()
        [seen] = [it for it in api.get("connections") if it["peer_port"] == number]
        assert (seen["peer_host"], seen["host"], seen["port"]) == (host, front_of(host), FRONT)
        assert seen["ssl"] == (port == "tls_listen")
        wire.send(spec.Queue.Declare(queue="absent", passive=True))
        wire.expect_channel_error(404)
        balancer.server.wait_for_log(message="closing channel", peer=join_address(host, number))


@pytest.mark.parametrize("port", PORTS)
def test_only_a_client_on_this_machine_counts_as_local(balancer, port):
    for header in line("127.0.0.1", 4000), binary("::1", 4000):
        assert balancer.admits_guest(port, header), header
    without_client = b"PROXY UNKNOWN\r\n", SIGNATURE + b"\x21\0\0\0", binary("127.0.0.1", 4000, command=0x20)
    for header in line(*CLIENT), binary(*CLIENT_6), *without_client:
        assert not balancer.admits_guest(port, header), header


def test_a_header_may_come_in_pieces_or_with_what_follows_it(balancer):
    for header in line(*CLIENT), binary(*CLIENT, padding=3000):
        assert balancer.status("http", header, "/metrics", "app") == 200
        wire = balancer.wire(balancer.socket("listen"), "app")
        wire.outgoing += header
        wire.greet()

        for end in 1, 6, 14, len(header) - 1:
            amqp, http = (balancer.relay(port, header[:end]) for port in ("listen", "http"))
            # These round trips let the broker see the first piece alone, and show that it holds nobody up.
            assert balancer.admits_guest("listen", line("::1", 1)) and balancer.admits_guest("http", line("::1", 1))
            amqp.sendall(header[end:])
            balancer.wire(amqp, "app").greet()
            http.sendall(header[end:] + b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert http.recv(12) == b"HTTP/1.1 401"


def test_a_header_from_another_address_is_not_believed(balancer):
    for header in line(*CLIENT), binary(*CLIENT):
        sock = balancer.relay("listen", header + PROTOCOL_HEADER, STRANGER)
        assert sock.recv(8) == PROTOCOL_HEADER
        assert "wrong protocol header" in balancer.server.wait_for_log(peer=join_address(*sock.getsockname()))["cause"]
        assert balancer.status("http", header, "/metrics", "app", STRANGER) == 400
    assert balancer.status("http", b"", "/metrics", source=STRANGER) == 200


@pytest.mark.parametrize("port", PORTS)
def test_a_proxy_without_a_valid_header_is_turned_away(balancer, port):
    for start, words in [
        (PROTOCOL_HEADER, "sent no PROXY protocol header"),
        (b"GET /metrics HTTP/1.1\r\n\r\n", "sent no PROXY protocol header"),
        (b"PROXY TCP4 192.0.2.7 nowhere 1 2\r\n", "is invalid"),
        (line(*CLIENT).replace(b"\r", b""), "is invalid"),
        (b"PROXY UNKNOWN " + b"x" * 100, "longer than 107 bytes"),
        (binary(*CLIENT, command=0x31), "is invalid"),
        (binary(*CLIENT, padding=5000), "longer than 4096 bytes"),
    ]:
        sock = balancer.socket(port)
        sock.sendall(start)
        assert words in balancer.cause_of_end(sock), start


def test_a_header_has_ten_seconds_in_all_and_a_health_check_is_not_logged(balancer):
    checks = [balancer.socket(port) for port in ("listen", "http")]
    checkers = {join_address(*sock.getsockname()) for sock in checks}
    for sock in checks:
        sock.close()
    slow = {join_address(*sock.getsockname()): sock for sock in (balancer.relay(it, b"PROXY ") for it in PORTS[::2])}

    # More pieces must not earn the sockets more time.
    for _ in range(7):
        assert select.select(list(slow.values()), [], [], 1)[0] == []
        for sock in slow.values():
            sock.sendall(b"x")
    until(lambda: slow.keys() <= {entry.get("peer") for entry in balancer.server.log}, 8)
    for sock in slow.values():
        assert "did not arrive within 10 s" in balancer.cause_of_end(sock)
    assert not checkers & {entry.get("peer") for entry in balancer.server.log}


def test_a_bad_network_stops_start_up(new_server):
    server = new_server(env={"SHARDMQ_PROXY_PROTOCOL_FROM": "10.0.0.0/8,10.0.0.0/33"})
    server.check_refusal_to_start("SHARDMQ_PROXY_PROTOCOL_FROM", "10.0.0.0/24")
