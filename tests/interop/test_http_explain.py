"""Explaining a route."""

import random

import pytest

from management import pick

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
