"""Reply queues and direct reply-to."""

import pytest
from pika import spec

from client import numbered
from features import confirming

pytestmark = pytest.mark.one_shard_too

REPLY_TO = "amq.rabbitmq.reply-to"


def ask(broker):
    """Gives a client that waits for direct replies, and its address."""
    requests, client = broker.queue(), broker.wire()
    client.consume(REPLY_TO, tag="replies", no_ack=True)
    client.publish("", requests, b"request", reply_to=REPLY_TO)
    client.flush()
    return client, broker.get(requests)[1].reply_to


def is_listening(broker, address):
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue=address, passive=True))
    event = wire.next()
    wire.close()
    assert event.is_a(spec.Queue.DeclareOk) or event.method.reply_code == 404
    return event.is_a(spec.Queue.DeclareOk)


def test_direct_reply_reaches_the_channel_that_asked(broker):
    """Two clients with the same consumer tag get different reply addresses."""
    requests, clients = broker.queue(), {b"one": broker.wire(), b"two": broker.wire()}
    for body, wire in clients.items():
        wire.consume(REPLY_TO, tag="same", no_ack=True)
        wire.publish("", requests, body, reply_to=REPLY_TO)
        wire.flush()
    for _ in clients:
        _, properties, body = broker.get(requests)
        assert properties.reply_to.startswith(REPLY_TO + ".")
        broker.publish("", properties.reply_to, b"re " + body)
    for body, wire in clients.items():
        reply = wire.expect(spec.Basic.Deliver)
        assert (reply.method.consumer_tag, reply.body) == ("same", b"re " + body)


def test_each_client_gets_its_answers_in_its_own_reply_queue(broker):
    requests, server, clients = broker.queue(), broker.wire(), [broker.wire() for _ in range(4)]
    server.consume(requests, no_ack=True)
    for number, client in enumerate(clients):
        replies = client.call(spec.Queue.Declare(queue="", exclusive=True), spec.Queue.DeclareOk).method.queue
        client.consume(replies, no_ack=True)
        for body in numbered(5):
            client.publish("", requests, body, reply_to=replies, correlation_id=str(number))
        client.flush()
    for request in server.deliveries(20):
        server.publish("", request.properties.reply_to, request.body, correlation_id=request.properties.correlation_id)
    server.flush()
    for number, client in enumerate(clients):
        seen = [(event.properties.correlation_id, event.body) for event in client.deliveries(5)]
        assert seen == [(str(number), body) for body in numbered(5)]


def test_direct_replies_come_in_order_are_confirmed_and_ignore_prefetch(broker):
    (client, address), server = ask(broker), confirming(broker)
    client.qos(1, global_qos=True)
    for body in numbered(20):
        server.publish("", address, body, correlation_id="c", delivery_mode=2)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in server.confirms(20))
    events = client.deliveries(20)
    assert [(e.method.delivery_tag, e.body) for e in events] == list(enumerate(numbered(20), 1))
    assert {(e.method.exchange, e.method.routing_key, e.properties.correlation_id) for e in events} == {
        ("", address, "c")
    }


def test_mandatory_reply_is_not_returned(broker):
    client, address = ask(broker)
    broker.publish("", address, b"reply", mandatory=True)
    assert client.expect(spec.Basic.Deliver).body == b"reply"


@pytest.mark.parametrize("passive", [True, False])
def test_pseudo_queue_and_a_live_address_can_be_declared(broker, passive):
    for name in REPLY_TO, ask(broker)[1]:
        answer = broker.ch.queue_declare(name, passive=passive).method
        assert (answer.queue, answer.message_count, answer.consumer_count) == (name, 0, 1)


@pytest.mark.parametrize("ending", ["cancel", "close", "death"])
def test_address_ends_with_its_consumer_and_late_replies_are_dropped(broker, ending):
    client, address = ask(broker)
    if ending == "cancel":
        client.call(spec.Basic.Cancel("replies"), spec.Basic.CancelOk)
    elif ending == "close":
        client.close_channel()
        client.open_channel(1)
    else:
        client.sock.close()
    broker.until(lambda: not is_listening(broker, address))
    if ending != "death":
        client.consume(REPLY_TO, tag="replies", no_ack=True)
    broker.publish("", address, b"late")
    if ending != "death":
        client.expect_silence()


@pytest.mark.shardmq_only("RabbitMQ closes the connection with 541")
def test_made_up_address_is_not_found(broker):
    assert not is_listening(broker, REPLY_TO + ".nobody")


def test_mandatory_reply_to_a_made_up_address_is_returned(broker):
    address, server = REPLY_TO + ".nobody", confirming(broker)
    server.publish("", address, b"m", mandatory=True)
    assert server.expect(spec.Basic.Return).method.reply_code == 312
    server.expect(spec.Basic.Ack)


def test_reply_consumer_must_not_acknowledge(broker):
    wire = broker.wire()
    wire.send(spec.Basic.Consume(queue=REPLY_TO))
    wire.expect_channel_error(406, "reply consumer", "acknowledge")


def test_channel_has_at_most_one_reply_consumer(broker):
    client, _ = ask(broker)
    client.send(spec.Basic.Consume(queue=REPLY_TO, no_ack=True))
    client.expect_channel_error(406, "reply consumer", "already")


def test_request_needs_a_reply_consumer_on_its_own_channel(broker):
    (client, _), requests = ask(broker), broker.queue()
    client.open_channel(2)
    client.publish("", requests, b"m", channel=2, reply_to=REPLY_TO)
    client.expect_channel_error(406, "reply consumer", "does not exist", channel=2)
    assert broker.ready(requests) == 0


def test_pseudo_queue_cannot_be_read_or_bound(broker):
    wire = broker.wire()
    for method in spec.Basic.Get(queue=REPLY_TO), spec.Queue.Bind(queue=REPLY_TO, exchange="amq.direct"):
        wire.send(method)
        wire.expect_channel_error(404, REPLY_TO)
