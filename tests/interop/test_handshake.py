"""From the protocol header to `connection.open-ok`: identity, login and tuning."""

import struct

import pika
import pytest
from pika import spec

from wire import PROTOCOL_HEADER, Wire

pytestmark = pytest.mark.no_cluster_run


def amqplain(user, password):
    """A field table without its length."""
    fields = {"LOGIN": user.encode(), "PASSWORD": password.encode()}
    return Wire.table({name: b"S" + struct.pack(">I", len(text)) + text for name, text in fields.items()})[4:]


def plain(user, password):
    return f"\0{user}\0{password}"


MECHANISMS = {"PLAIN": plain, "AMQPLAIN": amqplain}


@pytest.fixture
def wire(broker):
    return broker.wire(handshake=False)


def test_start_announces_what_clients_choose_their_behaviour_by(wire):
    start = wire.greet()
    assert (start.version_major, start.version_minor) == (0, 9)
    assert {b"PLAIN", b"AMQPLAIN"} <= set(start.mechanisms.split())
    assert b"en_US" in start.locales.split()
    assert start.server_properties["product"] == "RabbitMQ"
    capabilities = {name for name, offered in start.server_properties["capabilities"].items() if offered}
    assert capabilities >= {
        "authentication_failure_close",
        "basic.nack",
        "consumer_cancel_notify",
        "per_consumer_qos",
        "publisher_confirms",
    }


@pytest.mark.shardmq_only("its own name and version")
def test_start_names_shardmq_beside_the_compatibility_level(wire):
    properties = wire.greet().server_properties
    assert properties["version"] == "4.2.5"
    assert "shardmq" in properties["information"]
    assert properties["shardmq_version"]


def test_tune_offers_the_default_limits(wire):
    tune = wire.log_in()
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131072, 60)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_login(broker, wire, mechanism):
    login = broker.params.credentials
    wire.log_in(mechanism=mechanism, response=MECHANISMS[mechanism](login.username, login.password))
    wire.tune_and_open()


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("user, password", [("guest", "wrong"), ("guest", ""), ("nobody", "guest")])
def test_wrong_login_is_refused(broker, wire, mechanism, user, password):
    wire.greet()
    wire.start_ok(mechanism, MECHANISMS[mechanism](user, password))
    wire.expect_connection_error(403, "Login was refused", mechanism)
    broker.expect_logged_close(wire)


def test_wrong_login_is_silent_for_a_client_that_did_not_ask_to_be_told(wire):
    wire.greet()
    wire.start_ok(response=plain("guest", "wrong"), capabilities=())
    assert wire.expect_hang_up() == []


@pytest.mark.shardmq_only("reads the log")
def test_password_stays_out_of_the_log(broker, wire):
    wire.greet()
    wire.start_ok(response=plain("guest", "not-for-the-log"))
    wire.expect_connection_error(403)
    broker.expect_logged_close(wire)
    assert "not-for-the-log" not in broker.server.output


@pytest.mark.parametrize(
    "mechanism, response",
    [("UNHEARD-OF", plain("guest", "guest")), ("PLAIN", "no separators"), ("AMQPLAIN", Wire.table({})[4:])],
    ids=["unknown mechanism", "malformed PLAIN", "empty AMQPLAIN"],
)
def test_unusable_login_ends_the_connection(broker, wire, mechanism, response):
    wire.greet()
    wire.start_ok(mechanism, response)
    wire.expect_refusal()
    broker.expect_logged_close(wire)


def test_unknown_vhost_is_refused(broker, wire):
    tune = wire.log_in()
    wire.send(spec.Connection.TuneOk(tune.channel_max, tune.frame_max, 0), channel=0)
    wire.send(spec.Connection.Open("nowhere"), channel=0)
    close = wire.expect_connection_error(530, "vhost", "nowhere", "not found")
    assert (close.class_id, close.method_id) == (10, 40)
    broker.expect_logged_close(wire)


@pytest.mark.parametrize(
    "channel_max, frame_max",
    [(2048, 131072), (2047, 131073), (2047, 4095)],
    ids=["too many channels", "frames too large", "frames too small"],
)
def test_tuning_outside_the_limits_ends_the_connection(broker, wire, channel_max, frame_max):
    wire.log_in()
    wire.send(spec.Connection.TuneOk(channel_max, frame_max, 0), channel=0)
    wire.send(spec.Connection.Open(broker.params.virtual_host), channel=0)
    wire.expect_refusal()
    broker.expect_logged_close(wire)


def test_client_may_choose_lower_limits_and_a_longer_heartbeat(broker):
    broker.wire(channel_max=1, frame_max=8192, heartbeat=600).barrier()


def test_login_cannot_be_skipped(broker, wire):
    wire.greet()
    wire.send(spec.Connection.Open(broker.params.virtual_host), channel=0)
    wire.expect_refusal()
    broker.expect_logged_close(wire)


def test_channel_cannot_be_opened_before_the_connection(broker, wire):
    tune = wire.log_in()
    wire.send(spec.Connection.TuneOk(tune.channel_max, tune.frame_max, 0), channel=0)
    wire.send(spec.Channel.Open())
    wire.expect_refusal()
    broker.expect_logged_close(wire)


def test_whole_handshake_may_be_sent_without_waiting_for_the_answers(broker, wire):
    wire.outgoing += PROTOCOL_HEADER
    wire.start_ok()
    wire.send(spec.Connection.TuneOk(2047, 131072, 0), channel=0)
    wire.send(spec.Connection.Open(broker.params.virtual_host), channel=0)
    wire.send(spec.Channel.Open())
    for answer in spec.Connection.Start, spec.Connection.Tune, spec.Connection.OpenOk, spec.Channel.OpenOk:
        wire.expect(answer)


def test_other_protocol_version_gets_the_right_header_and_a_close(broker, wire):
    wire.outgoing += b"AMQP\x00\x00\x09\x02"
    assert wire.read_to_end() == PROTOCOL_HEADER
    broker.expect_logged_close(wire)


@pytest.mark.shardmq_only("RabbitMQ answers with the header of AMQP 1.0")
@pytest.mark.parametrize("greeting", [b"GET / HTTP/1.1\r\n\r\n", b"AMQP\x00\x01\x00\x00"], ids=["HTTP", "AMQP 1.0"])
def test_other_protocol_gets_the_right_header_and_a_close(broker, wire, greeting):
    wire.outgoing += greeting
    assert wire.read_to_end() == PROTOCOL_HEADER
    broker.expect_logged_close(wire)


def test_stock_client_understands_a_refused_login(broker):
    params = pika.ConnectionParameters(
        broker.params.host, broker.params.port, credentials=pika.PlainCredentials("guest", "wrong")
    )
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="ACCESS_REFUSED"):
        pika.BlockingConnection(params)
