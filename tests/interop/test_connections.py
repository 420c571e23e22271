"""An open connection: its channels, its heartbeats and its end."""

import time

import pytest
from pika import spec

from client import Broker
from wire import HEARTBEAT, PROTOCOL_HEADER

pytestmark = pytest.mark.one_shard_too


@pytest.mark.shardmq_only("RabbitMQ leaves it to the client to close the socket")
def test_close_is_answered_and_the_socket_is_closed(broker):
    wire = broker.wire()
    wire.call(spec.Connection.Close(200, "", 0, 0), spec.Connection.CloseOk, channel=0)
    assert wire.expect_hang_up() == []


def test_close_right_after_publishing_loses_nothing(broker):
    queues, wire = broker.queues(), broker.wire()
    for queue in queues:
        wire.publish("", queue, b"last")
    wire.close()
    assert [broker.get(queue)[2] for queue in queues] == [b"last"] * len(queues)


def test_update_secret_is_answered(broker):
    wire = broker.wire()
    update = spec.Connection.UpdateSecret(broker.params.credentials.password, "renewed")
    wire.call(update, spec.Connection.UpdateSecretOk, channel=0)
    wire.barrier()


def test_many_channels_each_count_their_own_delivery_tags(broker):
    queue, wire = broker.queue(), broker.wire()
    channels = [*range(2, 100), 2047]
    broker.fill([queue], len(channels))
    for channel in channels:
        wire.send(spec.Channel.Open(), channel)
    assert sorted(wire.expect(spec.Channel.OpenOk).channel for _ in channels) == channels
    for channel in channels:
        wire.send(spec.Basic.Get(queue=queue), channel)
    answers = [wire.expect(spec.Basic.GetOk) for _ in channels]
    assert sorted((event.channel, event.method.delivery_tag) for event in answers) == [(n, 1) for n in channels]


def test_reopened_channel_starts_afresh(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 2)
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    wire.qos(1)
    wire.consume(queue)
    wire.deliveries(1)
    wire.close_channel()
    wire.open_channel(1)
    wire.consume(queue)
    wire.publish("", queue, b"2")
    assert [(e.method.delivery_tag, e.body) for e in wire.deliveries(3)] == [(1, b"0"), (2, b"1"), (3, b"2")]
    wire.expect_silence()


def test_channel_error_leaves_the_other_channels_working(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.open_channel(2)
    wire.consume(queue, channel=2)
    wire.send(spec.Queue.Purge(queue=broker.name()))
    wire.expect_channel_error(404)
    broker.publish("", queue, b"m")
    assert wire.expect(spec.Basic.Deliver).channel == 2


def test_what_follows_a_channel_error_is_ignored_until_close_ok(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.send(spec.Queue.Purge(queue=broker.name()))
    wire.publish("", queue, b"ignored")
    wire.send(spec.Queue.Delete(queue=queue))
    wire.expect_channel_error(404)
    assert broker.bodies(queue) == []


def test_channel_close_that_crosses_the_brokers_own_is_answered(broker):
    wire = broker.wire()
    wire.call(spec.Queue.Purge(queue=broker.name()), spec.Channel.Close)
    wire.close_channel()
    wire.send(spec.Channel.CloseOk())
    wire.open_channel(1)


def test_channel_beyond_the_agreed_limit_closes_the_connection(broker):
    wire = broker.wire(channel_max=2)
    wire.open_channel(2)
    wire.send(spec.Channel.Open(), channel=3)
    wire.expect_connection_error(530, "channel_max")
    broker.expect_logged_close(wire)


def test_the_agreed_limit_counts_channels_whatever_their_numbers(broker):
    queue, wire = broker.queue(), broker.wire(channel_max=2)
    for number in 65_535, 2048:
        wire.open_channel(number)
        wire.consume(queue, channel=number, no_ack=True)
        wire.publish("", queue, b"high", channel=number)
        delivery = wire.expect(spec.Basic.Deliver)
        assert (delivery.channel, delivery.body) == (number, b"high")
        wire.close_channel(number)
    wire.open_channel(40_000)
    wire.send(spec.Channel.Open(), channel=2)
    wire.expect_connection_error(530, "number of channels opened (2)", "channel_max (2)")


def test_flow_on_is_answered(broker):
    assert broker.wire().call(spec.Channel.Flow(True), spec.Channel.FlowOk).method.active


@pytest.mark.parametrize(
    "method, word",
    [
        (spec.Channel.Flow(False), "active=false"),
        (spec.Basic.Qos(prefetch_size=1), "prefetch_size"),
        (spec.Basic.Recover(requeue=False), "requeue=false"),
    ],
    ids=["flow off", "prefetch size", "recover without requeue"],
)
def test_unimplemented_option_closes_the_connection(broker, method, word):
    wire = broker.wire()
    wire.send(method)
    close = wire.expect_connection_error(540, word)
    assert (close.class_id, close.method_id) == divmod(method.INDEX, 1 << 16)
    broker.expect_logged_close(wire)
    assert wire.expect_hang_up() == []


@pytest.mark.time_limit(15)
def test_silent_peer_is_dropped_and_one_that_sends_heartbeats_is_not(broker):
    queue = broker.queue()
    broker.fill([queue], 1)
    lively, unwatched, silent = broker.wire(heartbeat=1), broker.wire(heartbeat=0), broker.wire(heartbeat=1)
    silent.get(queue)

    def requeued():
        lively.frame(HEARTBEAT, 0, b"")
        lively.expect_silence(0.1)
        return broker.ready(queue)

    broker.until(requeued, seconds=8)
    silent.expect_refusal()
    broker.expect_logged_close(silent)
    lively.barrier()
    unwatched.barrier()
    assert lively.heartbeats
    assert not unwatched.heartbeats


@pytest.mark.time_limit(25)
def test_unfinished_handshake_ends_after_ten_seconds(new_server):
    """The limit is on the whole handshake, so sending a byte now and then does not extend it."""
    server = new_server(shards=4).start()
    broker = Broker(server.url, server)
    finished, started = broker.wire(), time.monotonic()
    mute, half_header, greeted, logged_in, slow = unfinished = [broker.wire(handshake=False) for _ in range(5)]
    half_header.sock.sendall(PROTOCOL_HEADER[:4])
    greeted.greet()
    logged_in.log_in()
    slow.greet()
    slow.start_ok()
    for octet in slow.take_outgoing()[:8]:
        slow.sock.sendall(bytes([octet]))
        mute.expect_silence(1)
    for wire in unfinished:
        wire.expect_refusal()
        broker.expect_logged_close(wire)
    assert 9.5 < time.monotonic() - started < 16
    finished.barrier()
    broker.disconnect()
