"""Arguments of the wrong type, out of range, changed or mistyped."""

import pytest
from pika import spec

from features import LONG_MS, QUORUM

TEN_YEARS_MS = 315_360_000_000
BAD = {
    "x-message-ttl": [-1, "1000", True, None, TEN_YEARS_MS + 1],
    "x-expires": [0, -1, "1000", TEN_YEARS_MS + 1],
    "x-max-length": [-1, "10", [1]],
    "x-max-length-bytes": [-1, "10"],
    "x-overflow": ["drop-tail", "", 1],
    "x-dead-letter-exchange": [1, True, None],
    "x-dead-letter-routing-key": ["without an exchange", 1],
    "x-max-priority": [-1, 256, "5"],
    "x-single-active-consumer": ["true", 1],
    "x-queue-type": ["fast", 1],
}
BAD_FOR_QUORUM = {"x-dead-letter-strategy": ["twice", 1]}
GOOD = {
    "x-message-ttl": (LONG_MS, TEN_YEARS_MS),
    "x-expires": (LONG_MS, TEN_YEARS_MS),
    "x-max-length": (0, 2**40),
    "x-max-length-bytes": (0, 2**40),
    "x-overflow": ("reject-publish", "reject-publish-dlx"),
    "x-dead-letter-exchange": ("", "other"),
    "x-max-priority": (1, 255),
    "x-single-active-consumer": (True, False),
}


def cases(table, base):
    return [pytest.param(base, name, value, id=f"{name}={value!r}") for name in table for value in table[name]]


def expect_refusal(broker, queue, arguments, name):
    wire = broker.wire()
    wire.send(spec.Queue.Declare(queue=queue, durable=True, arguments=arguments))
    wire.expect_channel_error(406, name)


@pytest.mark.no_cluster_run
@pytest.mark.parametrize(("base", "name", "value"), cases(BAD, {}) + cases(BAD_FOR_QUORUM, QUORUM))
def test_bad_queue_argument_is_named_and_nothing_is_declared(broker, base, name, value):
    queue = broker.name()
    expect_refusal(broker, queue, {**base, name: value}, name)
    assert not broker.exists(queue)


@pytest.mark.shardmq_only("RabbitMQ accepts these")
@pytest.mark.parametrize(
    ("base", "name", "value"),
    cases({"x-consumer-timeout": [-1, "1000"]}, {}) + cases({"x-delivery-limit": ["3", True]}, QUORUM),
)
def test_other_bad_queue_arguments_are_named_too(broker, base, name, value):
    expect_refusal(broker, broker.name(), {**base, name: value}, name)


@pytest.mark.parametrize("name", GOOD)
def test_redeclare_cannot_change_drop_or_add_an_argument(broker, name):
    one, other = ({name: value} for value in GOOD[name])
    queue = broker.queue(one, name=broker.queue(one))
    broker.queue(other)
    expect_refusal(broker, queue, other, name)
    expect_refusal(broker, queue, {}, name)
    expect_refusal(broker, broker.queue(), one, name)


@pytest.mark.parametrize(
    ("kind", "arguments", "word"),
    [
        ("direct", {"alternate-exchange": 1}, "alternate-exchange"),
        ("x-consistent-hash", {"hash-property": "colour"}, "colour"),
        ("x-consistent-hash", {"hash-header": "user", "hash-property": "message_id"}, "hash-header"),
    ],
)
def test_bad_exchange_argument_is_named_and_nothing_is_declared(broker, kind, arguments, word):
    exchange, wire = broker.name("exchange"), broker.wire()
    wire.send(spec.Exchange.Declare(exchange=exchange, type=kind, arguments=arguments))
    wire.expect_channel_error(406, word)
    assert not broker.exists(exchange)


def test_bad_consumer_priority_is_named(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.send(spec.Basic.Consume(queue=queue, arguments={"x-priority": "high"}))
    wire.expect_channel_error(406, "x-priority")
    assert broker.consumers(queue) == 0


@pytest.mark.shardmq_only("RabbitMQ is silent about it")
@pytest.mark.parametrize(("typo", "meant"), [("x-mesage-ttl", "x-message-ttl"), ("x-max-lenght", "x-max-length")])
def test_mistyped_argument_has_no_effect_and_a_warning_names_the_likely_one(broker, typo, meant):
    queue = broker.queue({typo: 0})
    broker.publish("", queue, b"m")
    assert broker.bodies(queue) == [b"m"]
    line = broker.until(lambda: next((e for e in broker.server.log[broker.log_start :] if typo in str(e)), None))
    assert line["level"] == "WARN"
    assert meant in str(line)
