"""An ack time-out returns one delivery and leaves its channel open, and a worker can extend the time."""

import time

import pytest
from pika import spec

from cluster import LOCAL
from features import LONG_MS, QUORUM, confirming, each_queue_type
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no ack time-outs")

EXTEND = "amq.shardmq.extend"
SHORT = {"x-ack-timeout": 50}
LONG = {"x-ack-timeout": LONG_MS}


def extend(wire, tag, timeout, **options):
    wire.publish("", EXTEND, b"", headers={"delivery-tag": tag, "timeout": timeout}, **options)
    wire.flush()


def is_extended(wire, tag, timeout):
    """For a wire in confirm mode."""
    extend(wire, tag, timeout)
    answer = wire.next()
    assert answer.is_a((spec.Basic.Ack, spec.Basic.Nack)), answer.method
    return answer.is_a(spec.Basic.Ack)


def hung_worker(broker, queue, prefetch=1, global_qos=False, **options):
    """Gives a wire that has got as many deliveries as its prefetch allows, with the tags from 1."""
    wire = broker.wire()
    wire.qos(prefetch, global_qos=global_qos)
    wire.consume(queue, **options)
    wire.deliveries(prefetch)
    return wire


def wait_until_ready(broker, queue, count):
    until(lambda: broker.ready(queue) == count)


@each_queue_type
@pytest.mark.parametrize("global_qos", [False, True], ids=["own", "global"])
def test_delivery_goes_back_and_fills_the_prefetch_until_its_late_ack(broker, kind, global_qos):
    queue = broker.queue({**kind, "x-ack-timeout": 200})
    broker.fill([queue], 2)
    start = time.monotonic()
    wire = hung_worker(broker, queue, global_qos=global_qos)
    wait_until_ready(broker, queue, 2)
    assert time.monotonic() - start > 0.19
    wire.expect_silence()
    wire.send(spec.Basic.Ack(1))
    [again] = wire.deliveries(1)
    assert (again.body, again.method.redelivered) == (b"0", True)
    if kind:
        assert again.properties.headers["x-delivery-count"] == 1


@pytest.mark.no_cluster_run
@pytest.mark.parametrize(
    "late",
    [spec.Basic.Ack(2, multiple=True), spec.Basic.Nack(2, requeue=False), spec.Basic.Reject(2, requeue=True)],
    ids=["ack", "nack", "reject"],
)
def test_late_settlement_of_a_get_leaves_the_next_holder_alone(broker, late):
    queue, wire, other = broker.queue(SHORT), broker.wire(), broker.wire()
    broker.fill([queue], 2)
    wire.get(queue)
    wire.get(queue)
    wait_until_ready(broker, queue, 2)
    other.consume(queue, arguments=LONG)
    other.deliveries(2)
    wire.send(late)
    wire.barrier()
    other.expect_silence()
    wire.send(late)
    wire.expect_channel_error(406, "unknown delivery tag 2")
    other.close_channel()
    assert broker.bodies(queue) == [b"0", b"1"]


def test_multiple_ack_settles_only_what_has_not_timed_out(broker):
    queue = broker.queue(LONG)
    broker.fill([queue], 3)
    wire = hung_worker(broker, queue, 3)
    wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    extend(wire, 2, 0)
    wait_until_ready(broker, queue, 1)
    wire.send(spec.Basic.Ack(3, multiple=True))
    wire.close_channel()
    assert broker.bodies(queue) == [b"1"]


def test_recover_frees_the_prefetch_and_a_close_returns_nothing_twice(broker):
    queue = broker.queue()
    broker.fill([queue], 1)
    wire = hung_worker(broker, queue, arguments=SHORT)
    wait_until_ready(broker, queue, 1)
    wire.call(spec.Basic.Recover(requeue=True), spec.Basic.RecoverOk)
    wire.deliveries(1)
    assert broker.get(queue)[2] == b"0"
    wire.close_channel()
    assert broker.ready(queue) == 0


def test_uncommitted_ack_can_be_extended_and_times_out(broker):
    queue = broker.queue(LONG)
    broker.fill([queue], 3)
    wire = hung_worker(broker, queue, 3)
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    wire.send(spec.Basic.Ack(3, multiple=True))
    extend(wire, 2, 1)
    extend(wire, 9, 1)
    wait_until_ready(broker, queue, 1)
    wire.call(spec.Tx.Rollback(), spec.Tx.RollbackOk)
    wire.send(spec.Basic.Ack(3, multiple=True))
    wire.expect_silence()
    wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    wire.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    wire.close_channel()
    assert broker.bodies(queue) == [b"1"]


@each_queue_type
def test_hung_single_active_consumer_makes_way(broker, kind):
    queue, standby = broker.queue({**kind, **LONG, "x-single-active-consumer": True}), broker.wire()
    broker.fill([queue], 2)
    hung = hung_worker(broker, queue, 2)
    standby.consume(queue)
    extend(hung, 1, 1)
    wait_until_ready(broker, queue, 1)
    standby.expect_silence()
    extend(hung, 2, 1)
    assert [event.body for event in standby.deliveries(2)] == [b"0", b"1"]
    hung.expect_silence()


def test_another_consumer_with_room_gets_the_message_first(broker):
    queue, hung, other = broker.queue(LONG), broker.wire(), broker.wire()
    hung.consume(queue)
    broker.publish("", queue, b"m")
    hung.deliveries(1)
    other.consume(queue)
    extend(hung, 1, 1)
    assert other.deliveries(1)[0].body == b"m"


@pytest.mark.parametrize(("retried", "ready"), [("failed", [b"2"]), ("returned", [b"0", b"1"])])
def test_time_out_and_reject_are_failures_and_a_nack_is_not(broker, retried, ready):
    queue = broker.queue({**QUORUM, **LONG, "x-delayed-retry-type": retried, "x-delayed-retry-min": LONG_MS})
    broker.fill([queue], 3)
    wire = hung_worker(broker, queue, 3)
    wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    extend(wire, 1, 0)
    wire.send(spec.Basic.Reject(2, requeue=True))
    wire.send(spec.Basic.Nack(3, requeue=True))
    wire.expect_silence()
    wait_until_ready(broker, queue, len(ready))
    assert broker.bodies(queue) == ready


@pytest.mark.no_cluster_run
def test_consumer_timeout_applies_only_if_it_is_the_shorter(broker):
    queue = broker.queue({**SHORT, "x-consumer-timeout": 100})
    broker.fill([queue], 1)
    spared = hung_worker(broker, queue)
    wait_until_ready(broker, queue, 1)
    hung_worker(broker, queue, arguments=LONG).expect_channel_error(406, "timed out")
    spared.barrier()


def test_policy_outlasts_the_default_consumer_timeout_and_a_time_out_is_logged(new_site):
    site = new_site("--consumer-timeout", "1s")
    queue = site.queue(name="q")
    site.policy({"ack-timeout": 1100})
    site.fill([queue], 1)
    wire = hung_worker(site, queue)
    site.server.wait_for_log(message="deliveries have timed out", peer=wire.address, count=1)
    wire.barrier()
    wait_until_ready(site, queue, 1)


@pytest.mark.no_cluster_run
@pytest.mark.parametrize("value", [0, -1, "soon"])
def test_bad_consumer_argument_is_named(broker, value):
    wire = broker.wire()
    wire.send(spec.Basic.Consume(queue=broker.queue(), arguments={"x-ack-timeout": value}))
    wire.expect_channel_error(406, "x-ack-timeout")


@pytest.mark.no_cluster_run
@pytest.mark.parametrize("argument", ["x-ack-timeout", "x-consumer-timeout"])
def test_extension_moves_either_time_out(broker, argument):
    queue, wire = broker.queue({argument: 700}), confirming(broker)
    broker.fill([queue], 1)
    wire.get(queue)
    assert is_extended(wire, 1, LONG_MS)
    wire.expect_silence(0.8)
    assert broker.ready(queue) == 0
    extend(wire, "1", "50")
    wire.expect(spec.Basic.Ack)
    wait_until_ready(broker, queue, 1)
    if argument == "x-consumer-timeout":
        wire.expect_channel_error(406, "timed out")
    else:
        assert not is_extended(wire, 1, LONG_MS)


def test_extensions_are_answered_among_the_confirms_and_never_returned(broker):
    queue, wire = broker.queue(), confirming(broker)
    broker.fill([queue], 2)
    wire.get(queue)
    wire.ack(wire.get(queue))
    for tag in 1, 2, 0, 1, 3:
        wire.publish("", queue, b"m", delivery_mode=2)
        extend(wire, tag, LONG_MS, mandatory=True)
    answers = list(wire.confirms(10))
    assert all(settled for _, settled in answers)
    assert {n for event, settled in answers if event.is_a(spec.Basic.Nack) for n in settled} == {4, 6, 10}


@pytest.mark.no_cluster_run
@pytest.mark.parametrize(
    ("headers", "name"),
    [
        (None, "delivery-tag"),
        ({"delivery-tag": 1}, "timeout"),
        ({"delivery-tag": -1, "timeout": 1}, "delivery-tag"),
        ({"delivery-tag": 1, "timeout": "soon"}, "timeout"),
        ({"delivery-tag": 1, "timeout": 1 << 62}, "timeout"),
    ],
)
def test_bad_header_of_an_extension_is_named(broker, headers, name):
    wire = broker.wire()
    wire.publish("", EXTEND, b"", headers=headers)
    wire.expect_channel_error(406, EXTEND, f"'{name}'")


def test_extension_needs_no_permission_to_write(site):
    queue, wire = site.queue(), site.wire_as(site.user(permissions={"write": "", "configure": ""}))
    site.fill([queue], 1)
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    wire.get(queue)
    assert is_extended(wire, 1, LONG_MS)
    wire.publish("", queue, b"m")
    wire.expect_channel_error(403)


def test_extension_passes_an_alarm_and_the_publishes_that_it_blocks(new_broker):
    broker = new_broker()
    queue = broker.queue({"x-ack-timeout": 1000})
    broker.store([queue], [b"extended", b"left"])
    broker.disconnect()
    broker.server.stop()
    broker.server.flags = "--disk-free-min", "1000PiB"
    broker.attach(broker.server.start().url)
    broker.server.wait_for_log(message="blocking publishers")
    wire = broker.confirming_wire()
    wire.get(queue)
    wire.get(queue)
    assert is_extended(wire, 2, 1000)
    wire.publish("", queue, b"blocked")
    extend(wire, 1, LONG_MS)
    wire.expect(spec.Connection.Blocked)
    assert broker.get(queue)[2] == b"left"
    wire.expect_silence()


def test_timed_out_delivery_fills_the_prefetch_at_the_next_leader(cluster):
    queue = cluster.broker(1).queue({**QUORUM, **LOCAL})
    cluster.wait_until_replicated(queue)
    broker = cluster.broker(2)
    broker.fill([queue], 1)
    wire = hung_worker(broker, queue, arguments=SHORT)
    wait_until_ready(broker, queue, 1)
    assert cluster.api().get(f"queues/%2F/{queue}")["leader"].startswith("shardmq-1@")
    cluster.kill(1)
    until(lambda: broker.consumers(queue) == 1)
    wire.expect_silence()
    wire.send(spec.Basic.Ack(1))
    assert wire.deliveries(1)[0].body == b"0"


def test_hung_workers_on_other_nodes_are_not_fed_while_a_third_goes_on(cluster):
    brokers = [cluster.broker(node) for node in (1, 2, 3)]
    for kind in {}, QUORUM:
        queue = brokers[0].queue({**kind, **LOCAL})
        brokers[0].fill([queue], 4)
        hung = [hung_worker(broker, queue, arguments=SHORT) for broker in brokers[:2]]
        wait_until_ready(brokers[0], queue, 4)
        worker, bodies = brokers[2].wire(), []
        worker.qos(1)
        worker.consume(queue)
        for _ in range(4):
            [delivery] = worker.deliveries(1)
            bodies.append(delivery.body)
            worker.ack(delivery)
        assert sorted(bodies) == [b"0", b"1", b"2", b"3"]
        worker.close()
        brokers[0].publish("", queue, b"next")
        for wire in hung:
            wire.expect_silence()
        hung[1].send(spec.Basic.Ack(1))
        assert hung[1].deliveries(1)[0].body == b"next"


def test_time_outs_carry_over_the_conversion_of_a_queue(cluster):
    broker = cluster.broker(1)
    queue = broker.queue({**LOCAL, **LONG})
    broker.fill([queue], 2)
    wire = hung_worker(broker, queue, 2)
    extend(wire, 1, 1)
    wait_until_ready(broker, queue, 1)
    cluster.api().post(f"queues/%2F/{queue}/convert", {"to": "quorum"})
    cluster.wait_until_replicated(queue)
    extend(wire, 2, 1)
    wait_until_ready(broker, queue, 2)
    wire.expect_silence()
    wire.send(spec.Basic.Ack(2, multiple=True))
    assert [event.body for event in wire.deliveries(2)] == [b"0", b"1"]
