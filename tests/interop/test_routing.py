"""Which queues a message reaches, for each type of exchange."""

import struct

import pytest
from pika import spec


def routed_keys(broker, kind, binding_keys, keys):
    """Binds one queue per binding key, publishes each key, and gives the keys that each queue got."""
    exchange = broker.exchange(kind)
    queues = {binding: broker.queue(bind=exchange, key=binding) for binding in binding_keys}
    for key in keys:
        broker.publish(exchange, key, key)
    return {binding: [body.decode() for body in broker.bodies(queue)] for binding, queue in queues.items()}


def headers_match(broker, binding, headers):
    exchange, queue = broker.exchange("headers"), broker.queue()
    broker.ch.queue_bind(queue, exchange, "bound", binding)
    broker.publish(exchange, "published", b"m", headers=headers)
    return broker.ready(queue) == 1


def test_default_exchange_routes_by_queue_name(broker):
    named, other = broker.queue(), broker.queue()
    broker.publish("", named, b"m")
    assert [(m.exchange, m.routing_key, body) for m, _, body in broker.messages(named)] == [("", named, b"m")]
    assert broker.bodies(other) == []


def test_direct_needs_the_exact_key(broker):
    wanted = {"a.b": ["a.b"], "a.*": ["a.*"], "#": [], "": [""]}
    assert routed_keys(broker, "direct", wanted, ["a.b", "A.B", "a", "a.*", ""]) == wanted


def test_direct_reaches_every_queue_with_that_key(broker):
    exchange = broker.exchange("direct")
    queues = broker.queues(bind=exchange, key="key")
    broker.publish(exchange, "key", b"m")
    assert [broker.bodies(queue) for queue in queues] == [[b"m"]] * len(queues)


def test_fanout_ignores_keys(broker):
    assert routed_keys(broker, "fanout", ["a", ""], ["a", "b"]) == {"a": ["a", "b"], "": ["a", "b"]}


@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_queue_gets_one_copy_however_many_bindings_match(broker, kind):
    exchange, queue = broker.exchange(kind), broker.queue()
    for key in "a.b", "a.*", "#", "#.#":
        for arguments in None, {"n": 1}:
            broker.ch.queue_bind(queue, exchange, key, arguments)
    broker.publish(exchange, "a.b", b"m", headers={"n": 1})
    assert broker.bodies(queue) == [b"m"]


def test_topic_key_may_have_no_words_or_empty_words(broker):
    keys = ["", "a", ".", "a.", "a..b"]
    wanted = {"": [""], "#": keys, "*": ["a"], "*.*": [".", "a."], "a.*.b": ["a..b"], "a.": ["a."]}
    assert routed_keys(broker, "topic", wanted, keys) == wanted


def test_topic_unbind_leaves_longer_and_shorter_patterns(broker):
    exchange = broker.exchange("topic")
    queues = {key: broker.queue(bind=exchange, key=key) for key in ("a", "a.b", "a.b.c")}
    broker.ch.queue_unbind(queues["a.b"], exchange, "a.b")
    for key in queues:
        broker.publish(exchange, key, b"m")
    assert [broker.ready(queue) for queue in queues.values()] == [1, 0, 1]


@pytest.mark.shardmq_only("a matcher that backtracks would never finish")
def test_topic_pattern_with_many_hashes_does_not_hang_the_broker(broker):
    patterns = ["#.a." * 40 + "b", "#." * 100 + "b"]
    hit, miss = "a." * 120 + "b", "a." * 120 + "c"
    assert routed_keys(broker, "topic", patterns, [miss, hit]) == {pattern: [hit] for pattern in patterns}


def test_topic_star_is_one_word_and_hash_is_any_number(broker):
    keys = ["eu", "eu.fr", "eu.fr.paid", "eu.fr.paid.late", "eu.paid", "europe.fr", "paid"]
    wanted = {
        "eu.*": ["eu.fr", "eu.paid"],
        "eu.#": ["eu", "eu.fr", "eu.fr.paid", "eu.fr.paid.late", "eu.paid"],
        "eu.*.paid.#": ["eu.fr.paid", "eu.fr.paid.late"],
        "eu.#.paid": ["eu.fr.paid", "eu.paid"],
        "#.paid": ["eu.fr.paid", "eu.paid", "paid"],
        "*.*.*": ["eu.fr.paid"],
        "eu*.fr": [],  # a wildcard is only one when it is the whole word
    }
    exchange = broker.exchange("topic")
    queues = {pattern: broker.queue(bind=exchange, key=pattern) for pattern in wanted}
    for key in keys:
        broker.publish(exchange, key, key)
    assert {p: [body.decode() for body in broker.bodies(q)] for p, q in queues.items()} == wanted


def test_headers_starting_with_x_count_only_in_the_with_x_modes(broker):
    messages = {b"both": {"size": 1, "x-zone": "a"}, b"size": {"size": 1}, b"zone": {"x-zone": "a"}, b"none": None}
    wanted = {
        "all": [b"both", b"size"],
        "any": [b"both", b"size"],
        "all-with-x": [b"both"],
        "any-with-x": [b"both", b"size", b"zone"],
    }
    exchange = broker.exchange("headers")
    queues = {mode: broker.queue() for mode in wanted}
    for mode, queue in queues.items():
        broker.ch.queue_bind(queue, exchange, "", {"x-match": mode, "size": 1, "x-zone": "a"})
    for body, headers in messages.items():
        broker.publish(exchange, "", body, headers=headers)
    assert {mode: broker.bodies(queue) for mode, queue in queues.items()} == wanted
    with broker.channel_error(406) as channel:
        channel.queue_bind(queues["all"], exchange, "", {"x-match": "most"})


def test_headers_all_is_the_default_and_any_needs_one(broker):
    binding = {"a": 1, "b": "two"}
    assert headers_match(broker, binding, {"a": 1, "b": "two", "c": 3})
    assert not headers_match(broker, binding, {"a": 1})
    assert not headers_match(broker, binding, {"a": 1, "b": "other"})
    assert headers_match(broker, binding | {"x-match": "any"}, {"a": 0, "b": "two"})
    assert not headers_match(broker, binding | {"x-match": "any"}, {"a": "1", "c": "two"})


def test_headers_void_value_means_present(broker):
    assert headers_match(broker, {"a": None}, {"a": "anything"})
    assert not headers_match(broker, {"a": None}, {"b": "anything"})


def test_headers_empty_all_matches_everything_and_empty_any_nothing(broker):
    assert headers_match(broker, {"x-match": "all"}, None)
    assert not headers_match(broker, {"x-match": "any"}, {"a": 1})


def test_headers_compare_integers_by_value_not_by_width(broker):
    exchange, queue, wire = broker.exchange("headers"), broker.queue(), broker.wire()
    broker.ch.queue_bind(queue, exchange, "", {"n": 100})
    for octet, layout in zip("IlbBsui", "iqbBhHI"):
        wire.publish(exchange, "", octet.encode(), raw_headers={"n": octet.encode() + struct.pack(">" + layout, 100)})
        assert wire.get(queue).body == octet.encode()


def test_headers_mode_must_be_a_string(broker):
    wire = broker.wire()
    wire.send(spec.Queue.Bind(queue=broker.queue(), exchange=broker.exchange("headers"), arguments={"x-match": 1}))
    wire.expect_channel_error(406, "x-match")
