"""Policies and operator policies, on queues and exchanges that already exist."""

import pytest
from pika import spec

from client import numbered
from features import LONG_MS, QUORUM, accepted, dead_letter_to, deaths, each_queue_type, reject, take
from management import pick
from storage import LITTLE_MEMORY, bulky

OPERATOR = "operator-policies"
TO_DEAD = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}


def capacity(site, queue="q"):
    """How many of 9 messages the queue keeps."""
    site.fill([queue], 9)
    return len(site.bodies(queue))


@each_queue_type
@pytest.mark.parametrize("key", ["max-length", "max-length-bytes"])
def test_length_limit_drops_the_head_into_dead_letters(site, kind, key):
    site.queue(name="dead")
    site.queue(kind, name="q")
    site.policy({key: 2, **TO_DEAD})
    site.expect("queues/{v}/q", policy="p", effective_policy_definition={key: 2, **TO_DEAD})
    site.fill(["q"], 5)
    assert take(site, "dead", 3) + site.bodies("q") == numbered(5)


def test_new_limit_trims_what_is_already_there_on_every_shard(site):
    queues = site.queues()
    site.fill(queues, 5)
    site.policy({"max-length": 2}, pattern="")
    site.until(lambda: all(site.ready(queue) == 2 for queue in queues))
    assert site.bodies(queues[0]) == [b"3", b"4"]


@pytest.mark.parametrize("overflow, dead", [("reject-publish", []), ("reject-publish-dlx", [b"second"])])
def test_overflow(site, overflow, dead):
    site.queue(name="dead")
    site.queue(name="q")
    site.policy({"max-length": 1, "overflow": overflow, **TO_DEAD})
    assert [accepted(site, "q", body) for body in (b"first", b"second")] == [True, False]
    assert take(site, "dead", len(dead)) == dead
    site.api.delete("policies/{v}/p")
    assert accepted(site, "q", b"third")
    assert (site.bodies("q"), site.ready("dead")) == ([b"first", b"third"], 0)


@each_queue_type
def test_message_ttl(site, kind):
    site.queue(name="dead")
    site.queue(kind, name="q")
    site.policy({"message-ttl": 20, **TO_DEAD})
    site.expect("queues/{v}/q", policy="p")
    site.publish("", "q", b"m")
    assert deaths(site.get("dead")[1]) == [("q", "expired", 1)]


def test_expires_removes_an_idle_queue_but_not_a_used_one(site):
    site.queue(name="idle")
    site.wire().consume(site.queue(name="used"))
    site.policy({"expires": 50}, pattern="")
    site.until(lambda: site.api.status("GET", "queues/{v}/idle") == 404)
    assert site.consumers("used") == 1


def test_removed_expires_spares_the_queue(site):
    wire = site.wire()
    wire.consume(site.queue(name="q"))
    site.policy({"expires": 50})
    site.api.delete("policies/{v}/p")
    wire.close()
    site.queue({"x-expires": 200}, name="clock")
    site.until(lambda: site.api.status("GET", "queues/{v}/clock") == 404)
    assert site.ready("q") == 0


def test_dead_letter_exchange_applies_to_messages_already_delivered(site):
    site.queue(name="dead", bind="amq.direct", key="q")
    site.fill([site.queue(name="q")], 1)
    method, _, _ = site.get("q", auto_ack=False)
    site.policy({"dead-letter-exchange": "amq.direct"})
    site.ch.basic_reject(method.delivery_tag, requeue=False)
    assert deaths(site.get("dead")[1]) == [("q", "rejected", 1)]


def test_delivery_limit(site):
    site.queue(name="dead")
    site.fill([site.queue(QUORUM, name="q")], 1)
    site.policy({"delivery-limit": 1, **TO_DEAD})
    site.expect("queues/{v}/q", policy="p", delivery_limit=1)
    for _ in range(2):
        reject(site, "q", requeue=True)
    assert deaths(site.get("dead")[1]) == [("q", "delivery_limit", 1)]


@pytest.mark.shardmq_only("RabbitMQ tries again only after three minutes")
def test_at_least_once_strategy_passes_a_full_target(site):
    site.fill([site.queue({"x-max-length": 1, "x-overflow": "reject-publish"}, name="dead")], 1)
    site.queue(QUORUM, name="q")
    site.policy({"dead-letter-strategy": "at-least-once", "overflow": "reject-publish", **TO_DEAD})
    site.publish("", "q", b"m")
    reject(site, "q")
    site.until(lambda: site.ready("dead") == 2)


@pytest.mark.shardmq_only("RabbitMQ looks for late acknowledgements once a minute")
def test_consumer_timeout_binds_consumers_that_start_afterwards(site):
    queue, wire = site.queue(name="q"), site.wire()
    site.policy({"consumer-timeout": 50})
    wire.consume(queue)
    site.publish("", queue, b"m")
    wire.expect(spec.Basic.Deliver)
    wire.expect_channel_error(406, "timed out")


def test_keys_that_tune_rabbitmq_are_accepted(site):
    tuning = {"queue-mode": "lazy", "queue-version": 2, "queue-leader-locator": "balanced", "target-group-size": 3}
    site.policy({**tuning, "max-length": 2})
    assert site.api.get("policies/{v}/p")["definition"] == {**tuning, "max-length": 2}


def test_alternate_exchange_comes_and_goes_and_yields_to_the_argument(site):
    site.queue(name="by-policy", bind="amq.fanout")
    site.queue(name="by-argument", bind="amq.direct", key="k")
    site.exchange("direct", name="x")
    site.exchange("direct", name="x-own", arguments={"alternate-exchange": "amq.direct"})
    site.publish("x", "k", b"before")
    site.policy({"alternate-exchange": "amq.fanout"}, pattern="^x")
    assert site.api.get("exchanges/{v}/x")["policy"] == "p"
    site.publish("x", "k", b"during")
    site.publish("x-own", "k", b"own")
    site.publish(site.exchange("direct", name="x-new"), "k", b"new")
    site.api.delete("policies/{v}/p")
    site.publish("x", "k", b"after")
    assert (site.bodies("by-policy"), site.bodies("by-argument")) == ([b"during", b"new"], [b"own"])


def test_only_the_policy_of_highest_priority_applies(site):
    site.queue(name="q")
    site.policy({"max-length": 2}, "low", priority=-1)
    site.policy({"max-length": 4}, "middle")
    site.policy({"message-ttl": LONG_MS}, "high", priority=7)
    for name, expected in ("high", 9), ("middle", 4), ("low", 2):
        assert capacity(site) == expected
        site.api.delete(f"policies/{{v}}/{name}")
    assert capacity(site) == 9
    site.expect("queues/{v}/q", policy=None)


def test_changed_pattern_moves_the_policy_to_other_queues(site):
    site.policy({"max-length": 2}, pattern="^(?!b)")
    queues = [site.queue(name=name) for name in "ab"]
    assert [capacity(site, queue) for queue in queues] == [2, 9]
    assert site.api.status("PUT", "policies/{v}/p", {"pattern": "b", "definition": {"max-length": 3}}) == 204
    assert [capacity(site, queue) for queue in queues] == [9, 3]


def test_policy_stays_in_its_vhost(site):
    other = site.add_vhost(f"{site.vhost}-other")
    site.queue(name="q")
    site.api.put(f"policies/{other}/p", {"pattern": "", "definition": {"max-length": 1}})
    assert capacity(site) == 9


@pytest.mark.parametrize(
    "apply_to, expected",
    [("all", "cqx"), ("queues", "cq"), ("classic_queues", "c"), ("quorum_queues", "q"), ("exchanges", "x")]
    + [("streams", "")],
)
def test_apply_to(site, apply_to, expected):
    site.queue(name="c")
    site.queue(QUORUM, name="q")
    site.exchange("direct", name="x")
    site.policy({"max-length-bytes": 2}, pattern="^.$", apply_to=apply_to)
    for kind, name in ("queues", "c"), ("queues", "q"), ("exchanges", "x"):
        site.expect(f"{kind}/{{v}}/{name}", policy="p" if name in expected else None)


@pytest.mark.parametrize("argument, policy, operator", [(2, 4, 6), (6, 2, 4), (4, 6, 2), (None, None, 2), (4, None, 2)])
def test_lowest_of_argument_policy_and_operator_policy_wins(site, argument, policy, operator):
    site.queue(argument and {"x-max-length": argument}, name="q")
    if policy:
        site.policy({"max-length": policy})
    site.policy({"max-length": operator}, "cap", kind=OPERATOR, apply_to="queues")
    assert capacity(site) == 2
    site.expect("queues/{v}/q", operator_policy="cap")
    site.api.delete(f"{OPERATOR}/{{v}}/cap")
    assert capacity(site) == min(argument or 9, policy or 9)


def test_arguments_that_are_no_limits_win_over_the_policy(site):
    site.queue(name="dead")
    site.queue({**dead_letter_to(site.queue(name="own")), "x-overflow": "drop-head"}, name="q")
    site.policy({**TO_DEAD, "max-length": 1, "overflow": "reject-publish"})
    site.fill(["q"], 2)
    assert (take(site, "own", 1), site.ready("dead")) == ([b"0"], 0)


@each_queue_type
@pytest.mark.parametrize("source", ["policies", OPERATOR])
@pytest.mark.parametrize("argument, policy", [("drop-head", "reject-publish"), ("reject-publish", "drop-head")])
def test_overflow_policy_overrules_the_argument_only_on_a_quorum_queue(site, kind, source, argument, policy):
    def overflow():
        # RabbitMQ's quorum queues take a message or two over the limit.
        answers = [accepted(site, "q", body) for body in numbered(5)]
        site.ch.queue_purge("q")
        return "drop-head" if all(answers) else "reject-publish"

    site.policy({"overflow": policy}, kind=source)
    site.queue({**kind, "x-max-length": 1, "x-overflow": argument}, name="q")
    assert overflow() == (policy if kind == QUORUM else argument)
    site.api.delete(f"{source}/{{v}}/p")
    site.settled(lambda: overflow() == argument)


def test_quorum_queue_keeps_its_own_dead_letter_target_under_an_overflow_policy(site):
    site.queue(name="dead")
    site.policy({**TO_DEAD, "overflow": "drop-head"})
    arguments = {**QUORUM, **dead_letter_to(site.queue(name="own")), "x-max-length": 1, "x-overflow": "reject-publish"}
    site.fill([site.queue(arguments, name="q")], 2)
    assert (take(site, "own", 1), site.ready("dead")) == ([b"0"], 0)


def test_policy_is_no_part_of_a_redeclaration(site):
    site.queue(name="q")
    site.policy({"max-length": 2})
    site.queue(name="q")
    assert "x-max-length" not in site.api.get("queues/{v}/q")["arguments"]
    with site.channel_error(406) as channel:
        channel.queue_declare("q", durable=True, arguments={"x-max-length": 2})


@pytest.mark.parametrize(
    "kind, change",
    [
        ("policies", {"definition": {}}),
        ("policies", {"definition": {"max-lenght": 1}}),
        ("policies", {"definition": {"max-length": -1}}),
        ("policies", {"definition": {"message-ttl": "soon"}}),
        ("policies", {"definition": {"expires": 0}}),
        ("policies", {"definition": {"overflow": "explode"}}),
        ("policies", {"definition": {"dead-letter-exchange": 1}}),
        ("policies", {"pattern": "("}),
        ("policies", {"priority": "high"}),
        ("policies", {"apply-to": "everything"}),
        (OPERATOR, {"definition": {"dead-letter-exchange": "x"}}),
    ],
    ids=str,
)
def test_bad_policy_leaves_the_old_one(site, kind, change):
    site.policy({"max-length": 2}, kind=kind)
    before = site.api.get(f"{kind}/{{v}}/p")
    site.api.refused(400, "PUT", f"{kind}/{{v}}/p", {**before, **change})
    assert site.api.get(f"{kind}/{{v}}") == [before]


def test_get_gives_nothing_that_a_new_limit_is_still_dropping(new_site):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(400)
    site.store([site.queue(name="q")], bodies)
    site.policy({"max-length": 1})
    assert site.get("q")[2] == bodies[-1]


def test_limit_reaches_a_backlog_on_disk(new_site):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(400)
    site.queue(name="dead")
    site.store([site.queue(name="q")], bodies)
    site.policy({"max-length": 100, **TO_DEAD})
    site.settled(lambda: site.ready("dead") == 300)
    site.restart()
    site.expect_bodies("dead", bodies[:300])
    site.expect_bodies("q", bodies[300:])


def test_policies_and_their_removal_survive(new_site, ending):
    site = new_site()
    site.queue(name="q", bind="amq.fanout")
    site.exchange("direct", name="x", durable=True)
    site.policy({"max-length": 4, "alternate-exchange": "amq.fanout"}, pattern="^[qx]$")
    site.policy({"max-length-bytes": 3}, "cap", kind=OPERATOR)
    site.policy({"max-length": 1}, "removed", priority=1)
    site.api.delete("policies/{v}/removed")
    site.restart(ending, shards=2)
    assert pick(site.api.get("queues/{v}/q"), "policy", "operator_policy") == ("p", "cap")
    assert capacity(site) == 3
    site.publish("x", "k", b"m")
    assert site.bodies("q") == [b"m"]
