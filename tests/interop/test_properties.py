"""Message properties travel as the publisher set them."""

from pika import spec

PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "headers": {"text": "grüß", "nested": {"list": [1, "two", {"three": None}]}},
    "delivery_mode": 2,
    "priority": 200,
    "correlation_id": "correlation",
    "reply_to": "replies",
    "expiration": "600000",
    "message_id": "message",
    "timestamp": 1_700_000_000,
    "type": "order.created",
    "user_id": "guest",
    "app_id": "shop",
    "cluster_id": "cluster",
}


def encoded(properties):
    return b"".join(spec.BasicProperties(**properties).encode())


def test_each_property_arrives_alone_and_with_all_the_others(broker):
    queue, wire = broker.queue(), broker.wire()
    everything = PROPERTIES | {"user_id": broker.params.credentials.username}
    choices = [{}, everything, *({name: value} for name, value in everything.items())]
    wire.consume(queue, no_ack=True)
    for properties in choices:
        wire.publish("", queue, b"m", **properties)
    assert [vars(e.properties) for e in wire.deliveries(len(choices))] == [
        vars(spec.BasicProperties(**properties)) for properties in choices
    ]


def test_properties_survive_get_requeue_and_return(broker):
    queue, wire = broker.queue(), broker.wire()
    properties = PROPERTIES | {"user_id": broker.params.credentials.username, "headers": {"n": 1}}
    wire.publish("", queue, b"m", **properties)
    first = wire.get(queue)
    wire.send(spec.Basic.Reject(first.method.delivery_tag, requeue=True))
    second = wire.get(queue)
    wire.publish("", broker.name(), b"m", mandatory=True, **properties)
    returned = wire.expect(spec.Basic.Return)
    assert [event.raw_properties for event in (first, second, returned)] == [encoded(properties)] * 3


def test_empty_values_stay_different_from_absent_ones(broker):
    queue, wire = broker.queue(), broker.wire()
    properties = {"content_type": "", "priority": 0, "message_id": "", "timestamp": 0}
    wire.publish("", queue, b"", **properties)
    assert wire.get(queue).raw_properties == encoded(properties)


def test_user_id_must_be_the_user_who_logged_in(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.publish("", queue, b"m", user_id="someone-else")
    wire.expect_channel_error(406, "user_id", "someone-else")
    assert broker.bodies(queue) == []
