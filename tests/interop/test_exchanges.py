"""Declaring, deleting and binding exchanges."""

import pytest
from pika import spec

STANDARD = {
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
}


def test_standard_exchanges_exist_and_may_be_redeclared_as_they_are(broker):
    for name, kind in STANDARD.items():
        broker.ch.exchange_declare(name, passive=True)
        broker.ch.exchange_declare(name, kind, durable=True)


def test_standard_exchange_routes(broker):
    queue = broker.queue(bind="amq.topic", key=f"{broker.prefix}.*")
    broker.publish("amq.topic", f"{broker.prefix}.word", b"m")
    assert broker.bodies(queue) == [b"m"]


def test_reserved_names_cannot_be_declared_or_deleted(broker):
    wire = broker.wire()
    wire.send(spec.Exchange.Declare(exchange="amq.mine", type="direct"))
    wire.expect_channel_error(403, "amq.mine", "reserved prefix")
    wire.send(spec.Exchange.Delete(exchange="amq.direct"))
    wire.expect_channel_error(403, "amq.direct")


def test_default_exchange_is_only_for_publishing(broker):
    queue, wire = broker.queue(), broker.wire()
    for method in (
        spec.Exchange.Declare(exchange="", type="direct", durable=True),
        spec.Exchange.Declare(exchange="", passive=True),
        spec.Exchange.Delete(exchange=""),
        spec.Queue.Bind(queue=queue, exchange="", routing_key="key"),
        spec.Queue.Unbind(queue=queue, exchange="", routing_key=queue),
    ):
        wire.send(method)
        close = wire.expect_channel_error(403, "default exchange")
        assert (close.class_id, close.method_id) == divmod(method.INDEX, 1 << 16)


def test_unknown_type_is_refused(broker):
    exchange, wire = broker.name("exchange"), broker.wire()
    wire.send(spec.Exchange.Declare(exchange=exchange, type="sideways"))
    wire.expect_channel_error(406, "exchange type", "sideways")
    assert not broker.exists(exchange)


def test_passive_declare_looks_only_at_the_name(broker):
    missing, wire = broker.name("exchange"), broker.wire()
    broker.ch.exchange_declare(broker.exchange("topic"), "sideways", passive=True, durable=True)
    wire.send(spec.Exchange.Declare(exchange=missing, passive=True))
    wire.expect_channel_error(404, "no exchange", missing)


def test_redeclare_keeps_the_bindings_and_ignores_unknown_arguments(broker):
    exchange = broker.exchange("fanout")
    queue = broker.queue(bind=exchange)
    broker.exchange("fanout", name=exchange, arguments={"note": "new"})
    broker.publish(exchange, "", b"m")
    assert broker.bodies(queue) == [b"m"]


@pytest.mark.parametrize(
    "field, value", [("type", "topic"), ("durable", True), ("auto_delete", True), ("internal", True)]
)
def test_redeclare_that_differs_is_refused(broker, field, value):
    exchange, wire = broker.exchange("direct"), broker.wire()
    wire.send(spec.Exchange.Declare(exchange=exchange, **{"type": "direct", field: value}))
    wire.expect_channel_error(406, f"inequivalent arg '{field}'", exchange)


def test_delete_takes_the_bindings_but_not_the_queues(broker):
    exchange = broker.exchange("fanout")
    queue = broker.queue(bind=exchange)
    broker.publish(exchange, "", b"before")
    broker.ch.exchange_delete(exchange)
    assert not broker.exists(exchange)
    broker.publish(broker.exchange("fanout", name=exchange), "", b"after")
    assert broker.bodies(queue) == [b"before"]


def test_delete_if_unused_needs_an_exchange_without_bindings(broker):
    exchange, wire = broker.exchange("direct"), broker.wire()
    queue = broker.queue(bind=exchange, key="key")
    delete = spec.Exchange.Delete(exchange=exchange, if_unused=True)
    wire.send(delete)
    wire.expect_channel_error(406, exchange, "in use")
    broker.ch.queue_delete(queue)
    wire.call(delete, spec.Exchange.DeleteOk)
    assert not broker.exists(exchange)


def test_bind_needs_both_ends_and_unbind_neither(broker):
    no_queue, no_exchange, wire = broker.name(), broker.name("exchange"), broker.wire()
    wire.send(spec.Queue.Bind(queue=no_queue, exchange=broker.exchange("direct")))
    wire.expect_channel_error(404, "no queue", no_queue)
    wire.send(spec.Queue.Bind(queue=broker.queue(), exchange=no_exchange))
    wire.expect_channel_error(404, "no exchange", no_exchange)
    wire.call(spec.Queue.Unbind(queue=no_queue, exchange=no_exchange), spec.Queue.UnbindOk)


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_binding_twice_is_undone_by_one_unbind(broker, kind):
    exchange, queue = broker.exchange(kind), broker.queue()
    for _ in range(2):
        broker.ch.queue_bind(queue, exchange, "key")
    broker.publish(exchange, "key", b"bound")
    broker.ch.queue_unbind(queue, exchange, "key")
    broker.publish(exchange, "key", b"unbound")
    assert broker.bodies(queue) == [b"bound"]


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_bindings_that_differ_only_in_arguments_are_separate(broker, kind):
    exchange, queue = broker.exchange(kind), broker.queue()
    for arguments in {"a": 1}, {"a": 1, "b": 2}:
        broker.ch.queue_bind(queue, exchange, "key", arguments)
    broker.ch.queue_unbind(queue, exchange, "key", {"a": 1})
    broker.publish(exchange, "key", b"one left", headers={"a": 1, "b": 2})
    broker.ch.queue_unbind(queue, exchange, "key", {"b": 2, "a": 1})  # the order of the fields means nothing
    broker.publish(exchange, "key", b"none left", headers={"a": 1, "b": 2})
    assert broker.bodies(queue) == [b"one left"]
