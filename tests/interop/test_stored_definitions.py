"""Which exchanges, queues and bindings are there after a restart."""

from pika import spec

from storage import PERSISTENT


def test_durable_definitions_keep_their_settings(new_broker, ending):
    broker = new_broker()
    exchange = broker.exchange("topic", durable=True, internal=True)
    queue = broker.queue(arguments={"x-max-length": 100})
    broker.restart(ending)
    assert broker.exists(exchange) and broker.exists(queue)
    broker.exchange("topic", name=exchange, durable=True, internal=True)
    broker.queue(name=queue, arguments={"x-max-length": 100})
    with broker.channel_error(406) as channel:
        channel.exchange_declare(exchange, "fanout", durable=True, internal=True)
    with broker.channel_error(406) as channel:
        channel.queue_declare(queue, durable=True)


def test_durable_bindings_route_as_before(new_broker, ending):
    broker = new_broker()
    topic, headers = broker.exchange("topic", durable=True), broker.exchange("headers", durable=True)
    by_key, by_header, built_in = broker.queue(bind=topic, key="a.*"), broker.queue(), broker.queue(bind="amq.fanout")
    broker.ch.queue_bind(by_header, headers, arguments={"x-match": "all", "colour": "red"})
    broker.restart(ending, shards=3)
    broker.publish(topic, "a.b", b"key")
    broker.publish(topic, "c", b"other key")
    broker.publish(headers, "", b"header", headers={"colour": "red"})
    broker.publish(headers, "", b"other header", headers={"colour": "blue"})
    broker.publish("amq.fanout", "", b"built in")
    assert [broker.bodies(queue) for queue in (by_key, by_header, built_in)] == [[b"key"], [b"header"], [b"built in"]]


def test_transient_definitions_and_their_bindings_are_gone(new_broker, ending):
    broker = new_broker()
    durable_exchange, exchange = broker.exchange("fanout", durable=True), broker.exchange("fanout")
    durable_queue, queue, exclusive = broker.queue(bind=exchange), broker.name(), broker.name()
    broker.ch.queue_declare(queue)
    broker.ch.queue_declare(exclusive, durable=True, exclusive=True)
    broker.ch.queue_bind(queue, durable_exchange)
    broker.store([queue, exclusive], [b"old"])
    broker.restart(ending)
    assert [name for name in (exchange, queue, exclusive) if broker.exists(name)] == []

    broker.exchange("fanout", name=exchange)
    broker.queue(name=queue)
    for source in exchange, durable_exchange:
        broker.publish(source, "", b"new")
    assert broker.bodies(queue) == broker.bodies(durable_queue) == []


def test_deletions_stay_done(new_broker, ending):
    broker = new_broker()
    kept, deleted = broker.exchange("fanout", durable=True), broker.exchange("fanout", durable=True)
    unbound, queue, auto_deleted = broker.queue(bind=kept), broker.queue(bind=kept), broker.name()
    broker.ch.queue_declare(auto_deleted, durable=True, auto_delete=True)
    broker.store([queue, auto_deleted], [b"old"])
    wire = broker.wire()
    wire.call(spec.Basic.Consume(queue=auto_deleted), spec.Basic.ConsumeOk)
    wire.close()
    broker.until(lambda: not broker.exists(auto_deleted))
    broker.ch.queue_unbind(unbound, kept, "")
    broker.ch.exchange_delete(deleted)
    broker.ch.queue_delete(queue)
    broker.restart(ending)
    assert [name for name in (deleted, queue, auto_deleted) if broker.exists(name)] == []
    broker.publish(kept, "", b"new")
    assert broker.bodies(unbound) == []


def test_queue_declared_again_inherits_nothing(new_broker, ending):
    broker = new_broker()
    queue = broker.queue(bind="amq.fanout")
    broker.store([queue], [b"old", b"older"])
    broker.ch.queue_delete(queue)
    broker.store([broker.queue(name=queue)], [b"new"])
    broker.restart(ending)
    broker.publish("amq.fanout", "", b"unroutable", delivery_mode=PERSISTENT)
    assert broker.bodies(queue) == [b"new"]
