"""Arguments and steps that the cases for queue features share."""

import pika
import pytest
from pika import spec

QUORUM = {"x-queue-type": "quorum"}
LONG_MS = 600_000  # a time that no case lives to see

each_queue_type = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])


def dead_letter_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def deaths(properties):
    return [(death["queue"], death["reason"], death["count"]) for death in properties.headers["x-death"]]


def reject(broker, queue, requeue=False):
    """Waits for a message, rejects it and gives it."""
    message = broker.get(queue, auto_ack=False)
    broker.ch.basic_reject(message[0].delivery_tag, requeue=requeue)
    return message


def take(broker, queue, count):
    """Waits for this many messages; gives their bodies."""
    return [broker.get(queue)[2] for _ in range(count)]


def accepted(broker, queue, body):
    try:
        broker.publish("", queue, body)
    except pika.exceptions.NackError:
        return False
    return True


def confirming(broker):
    wire = broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    return wire


def publish_all(broker, messages):
    """Publishes each (exchange, key, body, properties) and waits for the confirms."""
    wire, count = confirming(broker), 0
    for exchange, key, body, properties in messages:
        wire.publish(exchange, key, body, **properties)
        wire.flush()
        count += 1
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(count))
    wire.close()


def placement(broker, exchange, queues, keys):
    """Publishes once with each routing key; gives {key: the one queue that got it}."""
    publish_all(broker, ((exchange, key, key.encode(), {}) for key in keys))
    found = [(body.decode(), queue) for queue in queues for body in broker.bodies(queue)]
    assert sorted(key for key, _ in found) == sorted(keys)
    return dict(found)
