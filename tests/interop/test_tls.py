"""TLS listeners, client certificates, EXTERNAL logins and reloading."""

import contextlib
import os
import signal
import socket
import ssl
from datetime import datetime

import pika
import pytest
import trustme
from pika import spec

from accounts import definitions_flags, permission, user
from client import Broker
from waiting import WAIT_S, until
from wire import PROTOCOL_HEADER, Wire

RELOADED = "reloaded the TLS certificates"
DEFINITIONS = {
    "vhosts": [{"name": "/"}],
    "users": [user("guest"), {**user("device"), "password_hash": ""}],
    "permissions": [permission("guest", "/"), permission("device", "/", configure="^device")],
}

pytestmark = pytest.mark.time_limit(30)


class Site:
    """A broker with a TLS listener, its files, and clients for it."""

    def __init__(self, server, folder):
        self.server = server
        self.cert, self.key, self.client_ca = (folder / name for name in ("cert.pem", "key.pem", "clients.pem"))
        self.ca, self.clients = trustme.CA(), trustme.CA()
        self.clients.cert_pem.write_to_path(self.client_ca)
        self.install(self.ca)
        server.flags = definitions_flags(folder, DEFINITIONS)
        server.flags += ["--tls-listen", "127.0.0.1:0", "--tls-cert", self.cert, "--tls-key", self.key]
        self.closing = contextlib.ExitStack()

    def install(self, ca, **options):
        issued = ca.issue_cert("127.0.0.1", **options)
        self.cert.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(self.key)

    def start(self, client_certs=None):
        if client_certs:
            self.server.flags += ["--tls-client-ca", self.client_ca]
        if client_certs == "required":
            self.server.flags += ["--tls-require-client-cert"]
        self.server.start()

    def reload(self, **expected):
        start = len(self.server.log)
        self.server.process.send_signal(signal.SIGHUP)
        return self.server.wait_for_log(start, **expected)

    def identity(self, name, ca=None, **options):
        return (ca or self.clients).issue_cert("client.example", common_name=name, **options)

    def context(self, identity=None, trust=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        (trust or self.ca).configure_trust(context)
        if identity:
            identity.configure_cert(context)
        return context

    @property
    def params(self):
        return pika.URLParameters(f"amqp://guest:guest@{self.server.ready['tls_listen']}/%2F")

    def plain_wire(self):
        wire = Wire(self.params, handshake=False)
        self.closing.callback(lambda: wire.sock.close())
        return wire

    def wire(self, context=None, handshake=True):
        wire = self.plain_wire()
        wire.sock = (context or self.context()).wrap_socket(wire.sock, server_hostname="127.0.0.1")
        if handshake:
            wire.log_in()
            wire.tune_and_open()
        return wire

    def connect(self, identity=None):
        """A pika connection, which logs in with EXTERNAL if it has an identity."""
        params = self.params
        params.ssl_options = pika.SSLOptions(self.context(identity), "127.0.0.1")
        if identity:
            params.credentials = pika.credentials.ExternalCredentials()
        return pika.BlockingConnection(params)

    def plain_broker(self):
        broker = Broker(self.server.url, self.server)
        self.closing.callback(broker.disconnect)
        return broker

    def expect_failed_handshake(self, context):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            self.wire(context, handshake=False).greet()  # TLS 1.3 tells the client only when it reads


@pytest.fixture
def site(new_server, shards, tmp_path):
    site = Site(new_server(shards=shards), tmp_path)
    with site.closing:
        yield site


def test_tls_and_plain_clients_meet(site):
    site.start()
    broker = site.plain_broker()
    with site.connect() as connection:
        channel = connection.channel()
        for queue in broker.queues():
            channel.basic_publish("", queue, b"secret")
            assert broker.get(queue)[2] == b"secret"
            broker.publish("", queue, b"plain")
            assert channel.basic_get(queue, auto_ack=True)[2] == b"plain"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def test_protocol_versions(site, version):
    site.start()
    context = site.context()
    context.minimum_version = context.maximum_version = version
    site.wire(context).close()


def test_an_rsa_key_and_an_intermediate_certificate(site):
    site.install(site.ca.create_child_ca(), key_type=trustme.KeyType.RSA)
    site.start()
    site.wire().close()


def test_files_saved_on_windows(site):
    for path in site.cert, site.key:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    site.start()
    with site.connect() as connection:
        assert connection.channel().is_open


def test_large_messages(site):
    site.start()
    queue = site.plain_broker().queue()
    with site.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for size in 0, 16_383, 16_384, 16_385, 131_072, 12_000_000:  # a TLS record holds 16,384 bytes
            body = os.urandom(size)
            channel.basic_publish("", queue, body)
            same = channel.basic_get(queue, auto_ack=True)[2] == body
            assert same, size


def test_frames_in_tiny_records_and_many_in_one_write(site):
    site.start()
    queue = site.plain_broker().queue()
    wire = site.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    wire.publish("", queue, b"in pieces")
    for byte in wire.take_outgoing():
        wire.sock.sendall(bytes([byte]))
    for _ in range(3000):
        wire.publish("", queue, b"x" * 100)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(3001))
    assert wire.get(queue).body == b"in pieces"


def test_a_slow_reader_gets_everything_and_holds_nobody_up(site):
    site.start()
    broker = site.plain_broker()
    queue, other_queue = broker.queue(), broker.queue()
    slow = site.wire()
    slow.consume(queue, no_ack=True)
    filler, count = os.urandom(100_000), 300  # more than the sockets' buffers hold
    for n in range(count):
        broker.publish("", queue, b"%d " % n + filler)
    broker.publish("", other_queue, b"passes")
    assert site.wire().get(other_queue).body == b"passes"
    for n in range(count):
        same = slow.expect(spec.Basic.Deliver).body == b"%d " % n + filler
        assert same, n
    slow.barrier()


def test_a_client_that_vanishes_gives_its_messages_back(site):
    site.start()
    broker = site.plain_broker()
    queue = broker.queue()
    broker.publish("", queue, b"held")
    wire = site.wire()
    wire.get(queue)
    wire.sock.close()  # without TLS's close_notify
    assert broker.get(queue)[0].redelivered


def test_shutdown_reaches_tls_clients(site):
    site.start()
    wire = site.wire()
    site.server.process.send_signal(signal.SIGTERM)
    wire.expect_connection_error(320)
    assert site.server.wait() == 0


def test_plain_amqp_on_the_tls_port_is_turned_away(site):
    site.start()
    wire = site.plain_wire()
    wire.outgoing += PROTOCOL_HEADER
    assert wire.read_to_end()[:1] in (b"", b"\x15")  # at most a TLS alert
    until(lambda: wire.address in site.server.output)
    site.wire().close()


def test_tls_on_the_plain_port_is_turned_away(site):
    site.start()
    params = pika.URLParameters(site.server.url)
    with socket.create_connection((params.host, params.port), WAIT_S) as sock:
        with pytest.raises((ssl.SSLError, ConnectionError)):
            site.context().wrap_socket(sock, server_hostname="127.0.0.1")


def test_unfinished_handshakes_hold_nobody_up(site):
    site.start()
    for _ in range(8):
        site.plain_wire()
        site.plain_wire().sock.sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a ClientHello
    site.wire().close()


@pytest.mark.parametrize("client_certs", ["optional", "required"])
def test_external_logs_in_as_the_common_name(site, client_certs):
    site.start(client_certs)
    with site.connect(site.identity("device")) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("device.inbox", exclusive=True)
        channel.basic_publish("", "device.inbox", b"", pika.BasicProperties(user_id="device"))
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403.*device"):
            channel.queue_declare("other", exclusive=True)


def test_external_ignores_the_name_that_the_client_claims(site):
    site.start("optional")
    wire = site.wire(site.context(site.identity("device")), handshake=False)
    wire.log_in(mechanism="EXTERNAL", response="guest")
    wire.tune_and_open()
    wire.send(spec.Queue.Declare(queue="other", exclusive=True))
    wire.expect_channel_error(403, "'device'")


@pytest.mark.parametrize("name", ["stranger", None], ids=["unknown-user", "no-common-name"])
def test_external_needs_a_known_user(site, name):
    site.start("optional")
    wire = site.wire(site.context(site.identity(name)), handshake=False)
    wire.greet()
    wire.start_ok("EXTERNAL", "")
    wire.expect_connection_error(403)


@pytest.mark.parametrize("name, is_offered", [("device", True), ("stranger", False), (None, False)])
def test_external_is_offered_only_for_the_certificate_of_a_user(site, name, is_offered):
    site.start("required")
    context = site.context(site.identity(name))
    offer = site.wire(context, handshake=False).greet().mechanisms.split()
    assert (b"EXTERNAL" in offer) == is_offered
    site.wire(context).close()  # with guest's password


def test_external_needs_a_certificate(site):
    site.start("optional")
    plain = Wire(pika.URLParameters(site.server.url), handshake=False)
    with plain.sock:
        for wire in site.wire(handshake=False), plain:
            wire.greet()
            wire.start_ok("EXTERNAL", "device")
            wire.expect_refusal()


def test_passwords_work_with_and_without_an_optional_certificate(site):
    site.start("optional")
    for identity in None, site.identity("device"):
        wire = site.wire(site.context(identity))
        wire.call(spec.Queue.Declare(queue="", exclusive=True), spec.Queue.DeclareOk)  # as guest


def test_a_required_certificate_is_required(site):
    site.start("required")
    site.expect_failed_handshake(site.context())
    site.wire(site.context(site.identity("device"))).close()


@pytest.mark.parametrize("client_certs", ["optional", "required"])
def test_a_foreign_or_expired_certificate_is_refused(site, client_certs):
    site.start(client_certs)
    site.expect_failed_handshake(site.context(site.identity("device", trustme.CA())))
    past = {"not_before": datetime(2001, 1, 1), "not_after": datetime(2002, 1, 1)}
    site.expect_failed_handshake(site.context(site.identity("device", **past)))


def test_sighup_reloads_the_certificate_and_keeps_connections(site):
    site.start()
    before, renewed = site.wire(), trustme.CA()
    site.install(renewed)
    site.wire().close()
    site.reload(message=RELOADED)
    for _ in range(8):  # reaches every shard
        site.wire(site.context(trust=renewed)).close()
    site.expect_failed_handshake(site.context())
    before.barrier()


def test_sighup_reloads_the_client_ca(site):
    site.start("required")
    renewed = trustme.CA()
    renewed.cert_pem.write_to_path(site.client_ca)
    site.reload(message=RELOADED)
    site.connect(site.identity("device", renewed)).close()
    site.expect_failed_handshake(site.context(site.identity("device")))


def damage(path, how):
    if how == "missing":
        path.unlink()
    elif how == "mismatched":
        trustme.CA().issue_cert("127.0.0.1").private_key_pem.write_to_path(path)
    else:
        path.write_bytes({"empty": b"", "cut": path.read_bytes()[:100]}[how])


DAMAGE = [(file, how) for file in ("cert", "key", "client_ca") for how in ("missing", "empty", "cut")]
DAMAGE.append(("key", "mismatched"))


def test_a_failed_reload_keeps_the_old_certificates(site):
    site.start("required")
    for file, how in DAMAGE:
        path = getattr(site, file)
        good = path.read_bytes()
        damage(path, how)
        assert path.name in str(site.reload(level="ERROR"))
        site.connect(site.identity("device")).close()
        path.write_bytes(good)
    assert RELOADED not in site.server.output
    site.reload(message=RELOADED)


@pytest.mark.parametrize("file, how", DAMAGE)
def test_a_bad_file_stops_start_up(new_server, tmp_path, file, how):
    site = Site(new_server(), tmp_path)
    site.server.flags += ["--tls-client-ca", site.client_ca]
    damage(getattr(site, file), how)
    site.server.check_refusal_to_start(getattr(site, file).name)


@pytest.mark.parametrize("flag", ["--tls-cert", "--tls-key", "--tls-client-ca"])
def test_a_missing_flag_stops_start_up(new_server, tmp_path, flag):
    site = Site(new_server(), tmp_path)
    flags = site.server.flags
    flags += ["--tls-client-ca", site.client_ca, "--tls-require-client-cert"]
    del flags[flags.index(flag) : flags.index(flag) + 2]
    site.server.check_refusal_to_start(flag)
