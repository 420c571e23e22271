"""Explaining a route."""

import random

import pytest

from accounts import password_of
from manage import Commands
from management import message, pick

pytestmark = pytest.mark.shardmq_only("RabbitMQ cannot explain a route")


def explain(site, exchange, key, **more):
    return site.api.post(f"exchanges/{{v}}/{exchange}/explain", {"routing_key": key, **more})


def test_steps_name_the_bindings_that_match_and_nothing_is_published(site):
    site.exchange("topic", name="front")
    site.exchange("direct", name="back", arguments={"alternate-exchange": "amq.fanout"})
    site.ch.exchange_bind("back", "front", "a.*")
    site.queue(name="all", bind="front", key="#")
    site.queue(name="missed", bind="front", key="b.#")
    site.queue(name="rest", bind="amq.fanout")
    answer = explain(site, "front", "a.b")
    assert sorted(answer["queues"]) == ["all", "rest"]
    assert [pick(step, "exchange", "type", "unmatched", "alternate_exchange") for step in answer["steps"]] == [
        ("front", "topic", 1, None),
        ("back", "direct", 0, "amq.fanout"),
        ("amq.fanout", "fanout", 0, None),
    ]
    matching = [each for each in site.api.get("exchanges/{v}/front/bindings/source") if each["routing_key"] != "b.#"]
    assert sorted(answer["steps"][0]["bindings"], key=str) == sorted(matching, key=str)
    assert site.api.get("vhosts/{v}")["messages"] == 0


def test_default_exchange_and_missing_one(site):
    site.queue(name="q")
    assert [explain(site, "amq.default", key)["queues"] for key in ("q", "none")] == [["q"], []]
    site.api.refused(404, "POST", "exchanges/{v}/none/explain", {"routing_key": "k"})


def test_exchange_on_the_way_must_be_readable(site):
    site.queue(name="secret-queue", bind=site.exchange("fanout", name="secret"))
    site.ch.exchange_bind("secret", "amq.fanout")
    api = site.api_for(site.user("management", permissions={"read": "^amq"}))
    assert "secret-queue" not in str(api.refused(401, "POST", "exchanges/{v}/amq.fanout/explain", {"routing_key": ""}))


def reasons(answer):
    return [binding["reason"] for binding in answer["steps"][0]["missed"]]


def test_each_kind_of_miss_has_its_reason(site):
    site.queue(name="q")
    for kind, wanted, key, reason in [
        ("direct", "a", "a ", 'The routing key is "a ", not "a".'),
        (
            "direct",
            "a.*",
            "a.b",
            'The routing key is "a.b", not "a.*". Only a topic exchange takes * and # as wildcards.',
        ),
        ("topic", "*.eu.#", "a.us.b", 'Word 2 of the routing key is "us", not "eu".'),
        ("topic", "a*", "ab", 'Word 1 of the routing key is "ab", not "a*". A wildcard must be a whole word.'),
        ("topic", "a.*", "a.b.c", "The routing key has 3 words, but the pattern needs exactly 2."),
        ("topic", "", "a", "The routing key has 1 word, but the pattern needs exactly 0."),
        ("topic", "*.#.*", "", "The routing key has 0 words, but the pattern needs at least 2."),
        ("topic", "a.#.z", "a.b.c.y", 'Word 4 of the routing key is "y", not "z".'),
        ("topic", "a.#.m.#.z", "a.b.c.z", 'The words "b.c" of the routing key do not fit "#.m.#".'),
    ]:
        for exchange in site.exchange(kind), site.exchange("x-delayed-message", arguments={"x-delayed-type": kind}):
            site.api.post(f"bindings/{{v}}/e/{exchange}/q/q", {"routing_key": wanted})
            assert reasons(explain(site, exchange, key)) == [reason]

    for wanted, reason in [
        ({"n": 1, "same": True}, 'The header "n" is the text "1", not the number 1.'),
        ({"x-match": "any", "a": 1, "b": None}, 'The header "a" is missing. The header "b" is missing.'),
        ({"x-match": "any", "x-a": 1}, "It needs any one of its headers, but has none that counts."),
    ]:
        exchange = site.exchange("headers")
        site.ch.queue_bind("q", exchange, arguments=wanted)
        assert reasons(explain(site, exchange, "", headers={"n": "1", "same": True, "x-a": 1})) == [reason]

    hashing = site.exchange("x-consistent-hash")
    for queue in "q", site.queue():
        site.ch.queue_bind(queue, hashing, "1")
    assert "hash picks another" in reasons(explain(site, hashing, "k"))[0]
    assert reasons(explain(site, "amq.default", "Q"))[0] == 'The routing key is "Q", not "q".'


def test_of_many_misses_the_closest_are_listed(site):
    site.queue(name="q")
    for key in [*(f"a{n}" for n in range(60)), "orders.paid"]:
        site.ch.queue_bind("q", "amq.direct", key)
    (step,) = explain(site, "amq.direct", "order.paid")["steps"]
    assert (step["unmatched"], len(step["missed"]), step["missed"][0]["routing_key"]) == (61, 20, "orders.paid")


def test_what_a_publish_refuses_reaches_no_queue(site):
    site.queue(name="q", bind=site.exchange("fanout", name="inner", internal=True))
    site.ch.exchange_bind("inner", "amq.fanout")
    for exchange, properties in ("inner", {}), ("amq.fanout", {"expiration": "soon"}), ("amq.fanout", {"user_id": "x"}):
        error = site.api.refused(400, "POST", f"exchanges/{{v}}/{exchange}/publish", message("", **properties))
        answer = explain(site, exchange, "", properties=properties)
        assert answer["queues"] == [] and answer["refused"] in error["reason"]
    assert pick(explain(site, "amq.fanout", ""), "queues", "refused") == (["q"], None)


def test_a_permission_that_a_publish_would_need_is_named(site):
    site.queue(name="q", bind="amq.topic", key="#")
    reader, writer = site.user("management", permissions={"write": ""}), site.user("management")
    site.api.put(f"topic-permissions/{{v}}/{writer}", {"exchange": "amq.topic", "write": "^own$", "read": ".*"})
    for user, body in (reader, message("own")), (writer, message("own", headers={"CC": ["other"]})):
        api = site.api_for(user)
        error = api.refused(401, "POST", "exchanges/{v}/amq.topic/publish", body)
        answer = api.post("exchanges/{v}/amq.topic/explain", body)
        assert answer["queues"] == ["q"] and answer["not_permitted"] in error["reason"]
    assert api.post("exchanges/{v}/amq.topic/explain", message("own"))["not_permitted"] is None
    shardmq = Commands(site.http_url)
    shardmq.env["SHARDMQ_API_URL"] = f"http://{reader}:{password_of(reader)}@{shardmq.address}"
    assert "you may not publish it: write" in shardmq("exchanges", "explain", "amq.topic", "k", "--vhost", site.vhost)


def test_random_exchange_names_every_queue_that_it_may_pick(site):
    site.exchange("x-local-random", name="dice")
    site.ch.exchange_bind("dice", "amq.fanout")
    site.queue(name="always", bind="amq.fanout")
    site.api.post(f"bindings/{{v}}/e/dice/q/{site.queue(name='a')}", {})
    assert pick(explain(site, "dice", ""), "queues", "one_of") == (["a"], [])
    site.api.post(f"bindings/{{v}}/e/dice/q/{site.queue(name='b')}", {})
    answer = explain(site, "amq.fanout", "")
    assert pick(answer, "queues", "one_of") == (["always"], [["a", "b"]])
    assert pick(answer["steps"][1], "picks_at_random", "unmatched") == (True, 0)
    site.publish("amq.fanout", "", b"m")
    assert (site.ready("always"), site.ready("a") + site.ready("b")) == (1, 1)


@pytest.mark.parametrize("seed", range(4))
def test_explanation_agrees_with_a_real_publish(site, seed):
    """A random graph with cycles, alternate exchanges from arguments and from a policy, and CC keys."""
    chance = random.Random(seed)

    def key(words="ab"):
        return ".".join(chance.choices(words, k=chance.randint(1, 2)))

    def headers():
        return {name: chance.choice([1, "one"]) for name in chance.sample("xyz", chance.randint(1, 2))}

    kinds = dict(zip("ABCDEFG", ["topic", "topic", "direct", "direct", "headers", "fanout", "x-consistent-hash"]))
    for name, kind in kinds.items():
        site.exchange(kind, name=name, arguments={"alternate-exchange": chance.choice("ABEF")} if name in "AC" else {})
    site.policy({"alternate-exchange": "G"}, pattern="^D$")
    queues = [site.queue(name=f"q{n}") for n in range(8)]
    for source, kind in kinds.items():
        for destination in [*chance.sample(queues, 2), chance.choice("ABCDE")]:
            binding_key = {"topic": key("ab*#"), "x-consistent-hash": "2"}.get(kind, key())
            arguments = {"x-match": chance.choice(["all", "any"]), **headers()} if kind == "headers" else None
            bind = site.ch.queue_bind if destination in queues else site.ch.exchange_bind
            bind(destination, source, binding_key, arguments=arguments)

    outcomes = set()
    for _ in range(30):
        exchange, routing_key, table = chance.choice("ABCDEFG"), key(), headers()
        if chance.random() < 0.3:
            table[chance.choice(["CC", "BCC"])] = [key()]
        explained = sorted(explain(site, exchange, routing_key, headers=table)["queues"])
        site.publish(exchange, routing_key, b"m", headers=table)
        assert explained == [queue for queue in queues if site.bodies(queue)], (exchange, routing_key, table)
        outcomes.add(tuple(explained))
    assert len(outcomes) > 3
