"""Publishes and settlements that take effect on commit."""

import pytest
from pika import spec

from client import numbered
from features import confirming, dead_letter_to, each_queue_type

pytestmark = pytest.mark.one_shard_too


def transactional(broker):
    wire = broker.wire()
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    return wire


def commit(wire):
    wire.call(spec.Tx.Commit(), spec.Tx.CommitOk)


def rollback(wire):
    wire.call(spec.Tx.Rollback(), spec.Tx.RollbackOk)


def test_rollback_forgets_publishes_and_the_channel_stays_transactional(broker):
    queue, channel = broker.queue(), broker.channel()
    channel.tx_select()
    for _ in range(2):
        channel.basic_publish("", queue, b"dropped")
        channel.tx_rollback()
        channel.basic_publish("", queue, b"kept")
        assert channel.basic_get(queue)[0] is None
        channel.tx_commit()
        assert broker.bodies(queue) == [b"kept"]
    with broker.channel_error(406) as plain:
        plain.tx_commit()


def test_commit_ok_means_that_every_queue_has_its_messages_in_order(broker):
    queues, wire = broker.queues(), transactional(broker)
    for n, body in enumerate(numbered(5)):
        for queue in queues:
            wire.publish("", queue, body, delivery_mode=1 + n % 2)
    wire.barrier()
    assert not any(broker.ready(queue) for queue in queues)
    commit(wire)
    assert all(broker.bodies(queue) == numbered(5) for queue in queues)


def test_second_select_keeps_the_transaction_and_an_empty_one_is_fine(broker):
    queue, wire = broker.queue(), transactional(broker)
    commit(wire)
    rollback(wire)
    wire.publish("", queue, b"m")
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    commit(wire)
    assert broker.bodies(queue) == [b"m"]


@each_queue_type
def test_closing_the_channel_keeps_only_what_was_committed(broker, kind):
    jobs, results, wire = broker.queue(kind), broker.queue(kind), transactional(broker)
    broker.fill([jobs], 2)
    for end in commit, lambda wire: wire.close_channel():
        job = wire.get(jobs)
        wire.publish("", results, job.body)
        wire.ack(job)
        end(wire)
    assert broker.get(jobs)[2] == b"1"
    assert (broker.bodies(jobs), broker.bodies(results)) == ([], [b"0"])


def test_rollback_leaves_deliveries_unacknowledged_under_their_tags(broker):
    queue, wire = broker.queue(), transactional(broker)
    broker.fill([queue], 3)
    events = [wire.get(queue) for _ in range(3)]
    wire.send(spec.Basic.Ack(2, multiple=True))
    wire.send(spec.Basic.Reject(3, requeue=True))
    rollback(wire)
    assert broker.ready(queue) == 0
    wire.ack(events[1])
    commit(wire)
    wire.close_channel()
    broker.until(lambda: broker.ready(queue) >= 2)
    assert broker.bodies(queue) == [b"0", b"2"]


def test_ack_makes_room_only_on_commit(broker):
    queue, wire = broker.queue(), transactional(broker)
    broker.fill([queue], 2)
    wire.qos(1)
    wire.consume(queue)
    wire.ack(wire.expect(spec.Basic.Deliver))
    wire.expect_silence()
    wire.send(spec.Tx.Commit())
    assert {type(wire.next().method) for _ in range(2)} == {spec.Tx.CommitOk, spec.Basic.Deliver}


def test_rejections_take_effect_on_commit(broker):
    dead, wire = broker.queue(), transactional(broker)
    queue = broker.queue(dead_letter_to(dead))
    broker.fill([queue], 2)
    for requeue in True, False:
        wire.send(spec.Basic.Nack(wire.get(queue).method.delivery_tag, requeue=requeue))
    wire.barrier()
    assert (broker.ready(queue), broker.ready(dead)) == (0, 0)
    commit(wire)
    assert (broker.get(queue)[2], broker.get(dead)[2]) == (b"0", b"1")


def test_return_comes_on_commit_before_commit_ok(broker):
    wire = transactional(broker)
    wire.publish("", broker.name(), b"m", mandatory=True)
    wire.barrier()
    wire.call(spec.Tx.Commit(), spec.Basic.Return)
    wire.expect(spec.Tx.CommitOk)


def test_route_is_chosen_at_the_publish(broker):
    exchange, wire = broker.exchange("fanout"), transactional(broker)
    unbound = broker.queue(bind=exchange)
    wire.publish(exchange, "", b"m")
    wire.barrier()
    late = broker.queue(bind=exchange)
    broker.ch.queue_unbind(unbound, exchange, "")
    commit(wire)
    assert (broker.bodies(unbound), broker.bodies(late)) == ([b"m"], [])


@pytest.mark.shardmq_only("RabbitMQ closes the connection with 506")
def test_queue_deleted_before_the_commit_is_no_longer_a_target(broker):
    exchange, wire = broker.exchange("fanout"), transactional(broker)
    kept, deleted = broker.queue(bind=exchange), broker.queue(bind=exchange)
    wire.publish(exchange, "", b"m")
    wire.barrier()
    broker.ch.queue_delete(deleted)
    commit(wire)
    assert broker.bodies(kept) == [b"m"]


def test_full_queue_fails_the_commit_and_keeps_what_fitted(broker):
    queue, wire = broker.queue({"x-max-length": 1, "x-overflow": "reject-publish"}), transactional(broker)
    for body in numbered(2):
        wire.publish("", queue, body)
    wire.send(spec.Tx.Commit())
    wire.expect_channel_error(406, "partial tx completion")
    assert broker.bodies(queue) == [b"0"]


def test_missing_exchange_ends_the_transaction_at_once(broker):
    queue, wire = broker.queue(), transactional(broker)
    wire.publish("", queue, b"m")
    wire.publish(broker.name("exchange"), "", b"m")
    wire.expect_channel_error(404)
    assert broker.ready(queue) == 0


def test_second_ack_is_refused_before_the_commit(broker):
    queue, wire = broker.queue(), transactional(broker)
    broker.fill([queue], 1)
    event = wire.get(queue)
    wire.ack(event)
    wire.ack(event)
    wire.expect_channel_error(406, "unknown delivery tag")
    assert broker.get(queue)[2] == b"0"


@pytest.mark.parametrize("method", [spec.Tx.Commit, spec.Tx.Rollback])
def test_commit_and_rollback_need_a_select(broker, method):
    wire = broker.wire()
    wire.send(method())
    wire.expect_channel_error(406, "not transactional")


def test_transactions_and_confirms_exclude_each_other(broker):
    for wire, method in (transactional(broker), spec.Confirm.Select()), (confirming(broker), spec.Tx.Select()):
        wire.send(method)
        wire.expect_channel_error(406, "tx", "confirm")
