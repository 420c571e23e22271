"""Previews of a policy and of deleting an exchange, checked against what the change then does."""

import pytest

from manage import Commands
from management import names, pick

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no previews")


def preview(site, definition, name="p", pattern="^q", kind="policies", **fields):
    return site.api.post(f"{kind}/{{v}}/{name}/preview", {"pattern": pattern, "definition": definition, **fields})


def others(objects):
    return {item["name"]: item["other_policy"] for item in objects["items"]}


def test_policy_preview_goes_by_priorities_and_counts_what_then_goes(site):
    queues = {"q-plain": {}, "q-low": {}, "q-high": {}, "q-own": {"x-max-length": 2}, "other": {}}
    queues |= {"q-rejecting": {"x-overflow": "reject-publish"}, "q-dead": {"x-dead-letter-exchange": "amq.fanout"}}
    site.fill([site.queue(arguments, name=name) for name, arguments in queues.items()], 10)
    site.exchange("direct", name="q-exchange")
    site.policy({"max-length": 50}, "low", "low", priority=1)
    site.policy({"max-length": 50}, "high", "high", priority=9)
    site.policy({"max-length": 50}, "p", "other")
    before = site.definitions()

    answer = preview(site, {"max-length": 3}, priority=5)
    reached = dict.fromkeys(["q-dead", "q-own", "q-plain", "q-rejecting", "q-exchange"]) | {"q-low": "low"}
    assert (others(answer["applies"]), pick(answer["applies"], "queues", "exchanges")) == (reached, (5, 1))
    assert (others(answer["outranked"]), others(answer["released"])) == ({"q-high": "high"}, {"other": None})
    losses = {loss["name"]: pick(loss, "over_limit", "is_dead_lettered") for loss in answer["losses"]["items"]}
    assert losses == {"q-dead": (7, True), "q-low": (7, False), "q-plain": (7, False)}
    assert pick(answer, "messages_over_limit", "is_estimate") == (21, False)
    shown = Commands(site.http_url)(
        "policies", "set", "p", "^q", "max-length=3", "--priority", "5", "--dry-run", "--vhost", site.vhost
    )
    assert "queue q-high, by policy high" in shown and "would remove 21 messages at once" in shown
    waiting = sum(map(site.ready, queues))
    assert (site.definitions(), waiting) == (before, 62)

    site.policy({"max-length": 3}, "p", "^q", priority=5)
    site.until(lambda: sum(map(site.ready, queues)) == waiting - 21)
    assert {it["name"] for it in site.api.get("queues/{v}") if it["policy"] == "p"} | {"q-exchange"} == set(reached)


def test_limits_in_bytes_expiry_and_a_deletion_that_uncovers_a_limit(site):
    site.store([site.queue(name="q")], [b"0123456789"] * 10)
    answer = preview(site, {"max-length-bytes": 35}, kind="operator-policies")
    assert pick(answer, "messages_over_limit", "is_estimate") == (7, True)
    assert preview(site, {"expires": 60_000})["messages_expiring"] == 10
    assert preview(site, {"message-ttl": 1})["losses"]["count"] == 0
    skipping = preview(site, {"max-length": 1, "delivery-limit": 1})
    assert (skipping["applies"]["count"], "skips classic" in skipping["warnings"][0]) == (0, True)

    site.policy({"max-length": 50}, "shield", priority=1)
    site.policy({"max-length": 4}, "strict")
    answer = site.api.get("policies/{v}/shield/removal")
    assert (others(answer["released"]), answer["messages_over_limit"]) == ({"q": "strict"}, 6)
    site.api.delete("policies/{v}/shield")
    site.until(lambda: site.ready("q") == 4)


def test_preview_is_bounded_and_refuses_what_saving_would(site):
    site.api.post("definitions/{v}", {"queues": [{"name": f"q{n}", "durable": False} for n in range(120)]})
    applies = preview(site, {"max-length": 1})["applies"]
    assert (applies["count"], len(applies["items"])) == (120, 100)
    for pattern, definition in ("(", {"max-length": 1}), ("", {"max-lenght": 1}), ("", {"max-length": "1"}):
        body = {"pattern": pattern, "definition": definition}
        assert site.api.refused(400, "POST", "policies/{v}/p/preview", body) == site.api.refused(
            400, "PUT", "policies/{v}/p", body
        )
    site.api_for(site.user("management")).refused(401, "POST", "policies/{v}/p/preview", body)
    site.api_for(site.user("policymaker")).refused(401, "POST", "operator-policies/{v}/p/preview", body)
    site.api.refused(404, "GET", "policies/{v}/p/removal")


def test_exchange_removal_lists_what_then_goes(site):
    site.exchange("x-delayed-message", name="x", arguments={"x-delayed-type": "fanout"})
    site.exchange("fanout", name="feeder", auto_delete=True)
    site.exchange("direct", name="front", arguments={"alternate-exchange": "x"})
    for destination, source in ("x", "feeder"), ("x", "front"), ("amq.topic", "x"):
        site.ch.exchange_bind(destination, source)
    site.queue(name="bound", bind="x")
    site.queue({"x-dead-letter-exchange": "x"}, name="work")
    site.publish("x", "", b"held", headers={"x-delay": 3_600_000})

    answer = site.api.get("exchanges/{v}/x/removal")
    assert {field: value["items"] if isinstance(value, dict) else value for field, value in answer.items()} == {
        "bindings": 4,
        "messages_delayed": 1,
        "unbound_queues": ["bound"],
        "unbound_exchanges": ["amq.topic", "front"],
        "auto_deleted": ["feeder"],
        "dead_letter_exchange_of": ["work"],
        "alternate_exchange_of": ["front"],
    }
    assert "feeder" in names(site.api.get("exchanges/{v}"))
    site.api_for(site.user("management", permissions={"configure": ""})).refused(401, "GET", "exchanges/{v}/x/removal")

    warnings = Commands(site.http_url).run("exchanges", "delete", "x", "--yes", "--vhost", site.vhost).stderr
    assert "go with it: feeder" in warnings and "dead-letter exchange of these queues: work" in warnings
    assert not {"x", "feeder"} & set(names(site.api.get("exchanges/{v}")))
