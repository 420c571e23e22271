"""Where dead letters go, and the history that they carry."""

import datetime
import struct
import time

import pytest
from pika import spec

from client import numbered
from features import LONG_MS, QUORUM, dead_letter_to, deaths, each_queue_type, reject, take

pytestmark = pytest.mark.one_shard_too

CAUSES = {
    "rejected": {},
    "expired": {"x-message-ttl": 0},
    "maxlen": {"x-max-length": 0},
    "delivery_limit": {**QUORUM, "x-delivery-limit": 0},
}


def text(value):
    return b"S" + struct.pack(">I", len(value)) + value.encode()


def array(*items):
    return b"A" + struct.pack(">I", sum(map(len, items))) + b"".join(items)


def test_retry_loop_with_a_rejection_keeps_going_and_counts(broker):
    """One x-death entry per queue and reason, the newest first."""
    work = broker.name()
    delay = broker.queue({"x-message-ttl": 5, **dead_letter_to(work)})
    broker.queue(dead_letter_to(delay), name=work)
    broker.publish("", work, b"job")
    for _ in range(3):
        broker.ch.basic_reject(broker.get(work, auto_ack=False)[0].delivery_tag, requeue=False)
    method, properties, _ = broker.get(work)
    headers = properties.headers
    assert not method.redelivered
    assert [(d["queue"], d["reason"], d["count"]) for d in headers["x-death"]] == [
        (delay, "expired", 3),
        (work, "rejected", 3),
    ]
    assert (headers["x-first-death-queue"], headers["x-first-death-reason"]) == (work, "rejected")
    assert (headers["x-last-death-queue"], headers["x-last-death-reason"]) == (delay, "expired")


def test_dead_letter_loses_its_expiration_and_records_it(broker):
    exchange, dead = broker.exchange("direct"), broker.queue()
    source = broker.queue(dead_letter_to(dead), bind=exchange, key="job")
    broker.publish(exchange, "job", b"m", expiration="20")
    broker.until(lambda: broker.ready(dead))
    time.sleep(0.1)
    [(method, properties, _)] = broker.messages(dead)
    assert (method.exchange, method.routing_key, properties.expiration) == ("", dead, None)
    [death] = properties.headers["x-death"]
    assert isinstance(death.pop("time"), datetime.datetime)
    assert death == {
        "count": 1,
        "reason": "expired",
        "queue": source,
        "exchange": exchange,
        "routing-keys": ["job"],
        "original-expiration": "20",
    }


def test_x_death_sent_by_a_client_is_not_continued(broker):
    """Publishing a dead letter again, headers and all, starts a new history."""
    dead = broker.queue()
    delay = broker.queue({"x-message-ttl": 5, **dead_letter_to(dead)})
    headers = None
    for _ in range(3):
        broker.publish("", delay, b"job", headers=headers)
        headers = broker.get(dead)[1].headers
        assert [(d["queue"], d["count"]) for d in headers["x-death"]] == [(delay, 1)]


@pytest.mark.parametrize("reason", CAUSES)
def test_history_has_exactly_these_fields_and_types(broker, reason):
    exchange, dead, wire = broker.exchange("direct"), broker.queue(), broker.wire()
    source = broker.queue({**CAUSES[reason], **dead_letter_to(dead)}, bind=exchange, key="job")
    wire.consume(dead)
    broker.publish(exchange, "job", b"m")
    if reason in ("rejected", "delivery_limit"):
        reject(broker, source, requeue=reason == "delivery_limit")
    [event] = wire.deliveries(1)
    seconds = int(event.properties.headers["x-death"][0]["time"].replace(tzinfo=datetime.timezone.utc).timestamp())
    assert abs(seconds - time.time()) < 60
    origin = {"queue": text(source), "reason": text(reason), "exchange": text(exchange)}
    entry = {
        **origin,
        "count": b"l" + struct.pack(">q", 1),
        "time": b"T" + struct.pack(">Q", seconds),
        "routing-keys": array(text("job")),
    }
    summary = {f"x-{end}-death-{name}": value for end in ("first", "last") for name, value in origin.items()}
    assert event.properties.headers.keys() - {"x-delivery-count"} == {"x-death", *summary}
    assert [death.keys() for death in event.properties.headers["x-death"]] == [entry.keys()]
    for name, value in {**entry, **summary}.items():
        assert wire.table({name: value})[4:] in event.raw_properties, name


def test_other_properties_and_header_types_are_kept(broker):
    dead, wire = broker.queue(), broker.wire()
    source = broker.queue({"x-max-length": 0, **dead_letter_to(dead)})
    sent = {"content_type": "a/b", "delivery_mode": 2, "priority": 3, "reply_to": "r", "timestamp": 7, "app_id": "a"}
    wire.consume(dead)
    wire.publish("", source, b"m", **sent)
    wire.publish("", source, b"m", raw_headers={"small": b"B\x07"})
    plain, typed = wire.deliveries(2)
    assert {name: getattr(plain.properties, name) for name in sent} == sent
    assert b"\x05smallB\x07" in typed.raw_properties


@each_queue_type
def test_multiple_nack_dead_letters_in_order_under_the_original_key(broker, kind):
    exchange, wire = broker.exchange("direct"), broker.wire()
    source = broker.queue({**kind, "x-dead-letter-exchange": exchange})
    dead = broker.queue(bind=exchange, key=source)
    broker.fill([source], 5)
    wire.consume(source)
    wire.send(spec.Basic.Nack(wire.deliveries(5)[-1].method.delivery_tag, multiple=True, requeue=False))
    wire.barrier()
    seen = [(m.exchange, m.routing_key, m.redelivered, body) for m, _, body in (broker.get(dead) for _ in range(5))]
    assert seen == [(exchange, source, False, body) for body in numbered(5)]


def test_ack_purge_and_delete_dead_letter_nothing(broker):
    dead, wire = broker.queue(), broker.wire()
    source = broker.queue(dead_letter_to(dead))
    wire.consume(dead)
    broker.fill([source], 2)
    broker.ch.basic_ack(broker.get(source, auto_ack=False)[0].delivery_tag)
    broker.ch.queue_purge(source)
    broker.fill([source], 1)
    broker.ch.queue_delete(source)
    wire.expect_silence()


def test_same_queue_with_another_reason_gets_another_entry(broker):
    queue, wire = broker.name(), broker.wire()
    parking = broker.queue(dead_letter_to(queue))
    broker.queue(dead_letter_to(parking), name=queue)
    broker.publish("", queue, b"m", expiration="0")
    for name in parking, queue, parking:
        reject(broker, name)
    wire.consume(queue)
    [event] = wire.deliveries(1)
    assert deaths(event.properties) == [(parking, "rejected", 2), (queue, "rejected", 1), (queue, "expired", 1)]


def test_rejection_also_moves_the_expiration_into_the_history(broker):
    dead = broker.queue()
    source = broker.queue(dead_letter_to(dead))
    broker.publish("", source, b"m", expiration=str(LONG_MS))
    reject(broker, source)
    properties = broker.get(dead)[1]
    assert (properties.expiration, properties.headers["x-death"][0]["original-expiration"]) == (None, str(LONG_MS))


def test_cc_and_bcc_keys_route_the_dead_letter_and_bcc_stays_hidden(broker):
    exchange, graveyard = broker.exchange("direct"), broker.exchange("direct")
    source = broker.queue({"x-dead-letter-exchange": graveyard}, bind=exchange, key="to")
    queues = [broker.queue(bind=graveyard, key=key) for key in ("to", "copy", "blind")]
    broker.publish(exchange, "to", b"m", headers={"CC": ["copy"], "BCC": ["blind"]})
    reject(broker, source)
    for queue in queues:
        method, properties, _ = broker.get(queue)
        assert (method.routing_key, properties.headers["CC"]) == ("to", ["copy"])
        assert properties.headers["x-death"][0]["routing-keys"] == ["to", "copy"]
        assert "BCC" not in properties.headers


def test_dead_letter_routing_key_replaces_the_cc_and_bcc_keys(broker):
    exchange, graveyard = broker.exchange("fanout"), broker.exchange("direct")
    source = broker.queue({"x-dead-letter-exchange": graveyard, "x-dead-letter-routing-key": "dead"}, bind=exchange)
    dead, *others = (broker.queue(bind=graveyard, key=key) for key in ("dead", "to", "copy", "blind"))
    broker.publish(exchange, "to", b"m", headers={"CC": ["copy"], "BCC": ["blind"]})
    reject(broker, source)
    method, properties, _ = broker.get(dead)
    assert (method.routing_key, properties.headers["x-death"][0]["routing-keys"]) == ("dead", ["to", "copy"])
    assert (properties.headers["CC"], properties.headers.get("BCC")) == (["copy"], None)
    assert [broker.ready(queue) for queue in others] == [0, 0, 0]


@pytest.mark.parametrize("reason", ["expired", "maxlen"])
@pytest.mark.parametrize("length", [1, 3])
def test_cycle_without_a_rejection_is_cut_only_where_it_closes(broker, reason, length):
    watcher, wire = broker.queue(), broker.wire()
    exchanges, ring = [broker.exchange("fanout") for _ in range(length)], []
    for inward, outward in zip(exchanges, exchanges[1:] + exchanges[:1]):
        ring.append(broker.queue({**CAUSES[reason], "x-dead-letter-exchange": outward}, bind=inward))
    broker.ch.queue_bind(watcher, exchanges[0])
    wire.consume(watcher)
    broker.publish("", ring[0], b"m")
    assert deaths(wire.expect(spec.Basic.Deliver).properties) == [(queue, reason, 1) for queue in reversed(ring)]
    wire.expect_silence()
    assert not any(broker.ready(queue) for queue in ring)


def test_rejected_message_may_return_to_the_back_of_its_own_queue(broker):
    queue = broker.queue({"x-dead-letter-exchange": ""})
    broker.fill([queue], 2)
    assert [reject(broker, queue)[2] for _ in range(4)] == numbered(2) * 2
    assert deaths(broker.get(queue)[1]) == [(queue, "rejected", 2)]


def test_missing_exchange_drops_dead_letters_until_it_is_declared(broker):
    exchange, wire = broker.name("exchange"), broker.wire()
    source = broker.queue({"x-dead-letter-exchange": exchange})
    broker.fill([source], 2)
    wire.send(spec.Basic.Reject(wire.get(source).method.delivery_tag, requeue=False))
    wire.expect_silence()
    dead = broker.queue(bind=broker.exchange("fanout", name=exchange))
    reject(broker, source)
    assert broker.get(dead)[2] == b"1"
    assert (broker.ready(source), broker.ready(dead)) == (0, 0)


def test_dead_letter_exchange_may_be_internal_and_have_an_alternate(broker):
    alternate = broker.exchange("fanout")
    exchange = broker.exchange("direct", internal=True, arguments={"alternate-exchange": alternate})
    dead, source = broker.queue(bind=alternate), broker.queue({"x-max-length": 0, "x-dead-letter-exchange": exchange})
    broker.fill([source], 3)
    assert take(broker, dead, 3) == numbered(3)


def test_headers_exchange_can_route_on_the_reason(broker):
    exchange, dead = broker.exchange("headers"), broker.queue()
    broker.ch.queue_bind(dead, exchange, "", {"x-match": "all-with-x", "x-first-death-reason": "rejected"})
    source = broker.queue({"x-max-length": 1, "x-dead-letter-exchange": exchange})
    broker.fill([source], 2)
    reject(broker, source)
    assert broker.get(dead)[2] == b"1"


def test_dead_letters_of_many_queues_keep_each_queues_order(broker):
    dead, wire = broker.queue(), broker.wire()
    sources = broker.queues(arguments={"x-message-ttl": 10, **dead_letter_to(dead)})
    wire.consume(dead, no_ack=True)
    broker.fill(sources, 10)
    events = wire.deliveries(10 * len(sources))
    for source in sources:
        assert [e.body for e in events if e.properties.headers["x-first-death-queue"] == source] == numbered(10)


@pytest.mark.parametrize("ending", ["delete", "auto-delete", "exclusive"])
def test_queue_that_is_deleted_first_sends_all_its_dead_letters(broker, ending):
    dead, source, wire, count = broker.queue(), broker.name(), broker.wire(), 2000
    flags = {"auto_delete": ending == "auto-delete", "exclusive": ending == "exclusive"}
    wire.call(spec.Queue.Declare(queue=source, arguments=dead_letter_to(dead), **flags), spec.Queue.DeclareOk)
    wire.consume(source)
    broker.fill([source], count)
    wire.deliveries(count)
    wire.send(spec.Basic.Nack(count, multiple=True, requeue=False))
    if ending == "delete":
        wire.send(spec.Queue.Delete(queue=source, nowait=True))
    wire.close()
    broker.until(lambda: broker.ready(dead) == count)


@pytest.mark.time_limit(30)
def test_queue_that_expires_while_its_messages_do_dead_letters_them_all(broker):
    dead, source, wire, count = broker.queue(), broker.name(), broker.wire(), 10_000
    arguments = {"x-message-ttl": 0, "x-expires": 300, **dead_letter_to(dead)}
    wire.send(spec.Queue.Declare(queue=source, arguments=arguments, nowait=True))
    wire.consume(source)  # it holds the messages, and keeps the queue in use
    broker.fill([source], count)
    wire.close()
    deadline = time.monotonic() + 20
    while broker.ready(dead) < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert broker.ready(dead) == count


def test_deeply_nested_cc_entry_does_not_spoil_the_dead_letter(broker):
    """pika cannot decode such a message, so a headers exchange looks at it."""
    exchange, dead, wire = broker.exchange("headers"), broker.queue(), broker.wire()
    broker.ch.queue_bind(dead, exchange, "", {"mine": True})
    second = broker.queue({"x-message-ttl": 0, "x-dead-letter-exchange": exchange})
    first = broker.queue({"x-message-ttl": 0, **dead_letter_to(second)})
    nested = b"V"
    for _ in range(63):
        nested = b"A" + struct.pack(">I", len(nested)) + nested
    wire.publish("", first, b"m", raw_headers={"CC": nested, "mine": b"t\x01"})
    wire.flush()
    broker.until(lambda: broker.ready(dead) == 1)


def test_full_queues_that_dead_letter_into_each_other_come_to_rest(own_broker):
    """Cutting cycles alone leaves a copy for every order of the queues, which is millions."""
    exchange, watcher = own_broker.exchange("fanout"), own_broker.queue()
    for _ in range(11):
        arguments = {"x-max-length": 0, "x-overflow": "reject-publish-dlx", "x-dead-letter-exchange": exchange}
        own_broker.queue(arguments, bind=exchange)
    own_broker.ch.queue_bind(watcher, exchange)
    wire = own_broker.wire()
    wire.publish(exchange, "", bytes(4096))
    wire.barrier()
    counts = [0]

    def is_at_rest():
        time.sleep(0.3)
        counts.append(own_broker.ready(watcher))
        return counts[-1] == counts[-2] > 11

    own_broker.until(is_at_rest)
