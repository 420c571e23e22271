"""Starting and cancelling consumers, and `basic.get`."""

import pytest
from pika import spec

from client import numbered

pytestmark = pytest.mark.one_shard_too


def test_delivery_says_where_the_message_came_from(broker):
    exchange, wire = broker.exchange("topic"), broker.wire()
    wire.consume(broker.queue(bind=exchange, key="#"), tag="reader")
    broker.publish(exchange, "a.b", b"m")
    m = wire.expect(spec.Basic.Deliver).method
    assert (m.consumer_tag, m.delivery_tag, m.redelivered) == ("reader", 1, False)
    assert (m.exchange, m.routing_key) == (exchange, "a.b")


def test_get_counts_what_is_left_and_then_finds_nothing(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 3)
    answers = [wire.get(queue) for _ in range(3)]
    assert [(event.body, event.method.message_count) for event in answers] == [(b"0", 2), (b"1", 1), (b"2", 0)]
    wire.call(spec.Basic.Get(queue=queue), spec.Basic.GetEmpty)


def test_generated_tags_are_distinct_and_can_be_cancelled(broker):
    queue, wire = broker.queue(), broker.wire()
    tags = {wire.call(spec.Basic.Consume(queue=queue), spec.Basic.ConsumeOk).method.consumer_tag for _ in range(3)}
    assert len(tags) == broker.consumers(queue) == 3
    for tag in tags:
        assert tag.startswith("amq.ctag-")
        assert wire.call(spec.Basic.Cancel(tag), spec.Basic.CancelOk).method.consumer_tag == tag
    assert broker.consumers(queue) == 0


def test_duplicate_tag_closes_the_connection(broker):
    wire = broker.wire()
    wire.consume(broker.queue(), tag="twice")
    wire.send(spec.Basic.Consume(queue=broker.queue(), consumer_tag="twice"))
    wire.expect_connection_error(530, "consumer tag", "twice")


def test_tag_is_free_on_another_channel_and_after_a_cancel(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.open_channel(2)
    for channel in 1, 2:
        wire.consume(queue, tag="same", channel=channel)
    wire.call(spec.Basic.Cancel("same"), spec.Basic.CancelOk)
    wire.consume(queue, tag="same")
    assert broker.consumers(queue) == 2


def test_cancel_of_an_unknown_tag_succeeds(broker):
    assert broker.wire().call(spec.Basic.Cancel("nobody"), spec.Basic.CancelOk).method.consumer_tag == "nobody"


def test_exclusive_consumer_keeps_other_consumers_out_until_it_ends(broker):
    queue, first, second = broker.queue(), broker.wire(), broker.wire()
    first.consume(queue, exclusive=True)
    second.send(spec.Basic.Consume(queue=queue))
    second.expect_channel_error(403, queue, "exclusive use")
    second.call(spec.Basic.Get(queue=queue), spec.Basic.GetEmpty)
    first.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    second.consume(queue)


def test_exclusive_consumer_needs_a_queue_without_consumers(broker):
    queue, first, second = broker.queue(), broker.wire(), broker.wire()
    first.consume(queue)
    second.send(spec.Basic.Consume(queue=queue, exclusive=True))
    second.expect_channel_error(403, queue, "exclusive use")
    assert broker.consumers(queue) == 1


def test_no_local_is_ignored(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue, no_local=True)
    wire.publish("", queue, b"own")
    assert wire.expect(spec.Basic.Deliver).body == b"own"


def test_cancel_leaves_deliveries_unacknowledged(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 2)
    wire.consume(queue)
    first, _ = wire.deliveries(2)
    wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    assert broker.bodies(queue) == []
    wire.send(spec.Basic.Ack(first.method.delivery_tag))
    wire.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
    assert broker.bodies(queue) == [b"1"]


def test_deleting_a_queue_cancels_its_consumer_and_a_late_ack_is_harmless(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 1)
    wire.consume(queue, tag="reader")
    [delivery] = wire.deliveries(1)
    broker.ch.queue_delete(queue)
    cancel = wire.expect(spec.Basic.Cancel).method
    assert (cancel.consumer_tag, cancel.nowait) == ("reader", True)
    wire.send(spec.Basic.Ack(delivery.method.delivery_tag))
    wire.barrier()


def test_tag_is_free_again_after_the_broker_cancelled_it(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue, tag="reader")
    broker.ch.queue_delete(queue)
    wire.expect(spec.Basic.Cancel)
    wire.consume(broker.queue(name=queue), tag="reader")


def test_client_that_did_not_ask_for_cancel_notifications_gets_none(broker):
    queue, wire = broker.queue(), broker.wire(handshake=False)
    wire.log_in(capabilities=())
    wire.tune_and_open()
    wire.consume(queue)
    broker.ch.queue_delete(queue)
    wire.expect_silence()
    wire.barrier()


def test_stock_client_consumes_and_acknowledges(broker):
    queue, channel, seen = broker.queue(), broker.channel(), []
    broker.fill([queue], 20)
    channel.basic_qos(prefetch_count=3)
    for method, _, body in channel.consume(queue):
        seen.append(body)
        channel.basic_ack(method.delivery_tag)
        if len(seen) == 20:
            break
    channel.close()
    assert seen == numbered(20)
    assert broker.ready(queue) == 0
