"""What is declared on one node holds on all, and a minority changes nothing."""

import pytest
from pika import spec

from accounts import Logins, definitions_flags, permission, refused, user
from client import numbered
from cluster import LOCAL, WATCHFUL
from features import QUORUM
from management import EVERYTHING, Api, in_order, names


def apis(cluster):
    return [Api(node.http_url) for node in cluster]


def test_a_binding_works_on_every_node_once_it_is_answered(cluster):
    brokers = cluster.brokers()
    exchange = brokers[0].exchange("direct")
    for home in brokers:
        queue = home.queue(LOCAL)
        for n, binder in enumerate(brokers * 3):
            binder.ch.queue_bind(queue, exchange, str(n))
            for publisher in brokers:
                publisher.publish(exchange, str(n), b"bound", mandatory=True)
            binder.ch.queue_unbind(queue, exchange, str(n))
            for publisher in brokers:
                publisher.publish(exchange, str(n), b"unbound")
        assert home.bodies(queue) == [b"bound"] * 27


def test_of_declarations_that_differ_on_each_node_one_wins(cluster):
    brokers = cluster.brokers()
    wires = [broker.wire() for broker in brokers]
    for name in map(str, range(10)):
        for length, wire in enumerate(wires, 1):
            wire.send(spec.Queue.Declare(queue=name, durable=True, arguments={"x-max-length": length}))
            wire.flush()
        answers = [wire.next() for wire in wires]
        [winner] = [length for length, answer in enumerate(answers, 1) if answer.is_a(spec.Queue.DeclareOk)]
        for wire, answer in zip(wires, answers):
            if answer.is_a(spec.Channel.Close):
                assert answer.method.reply_code == 406
                wire.send(spec.Channel.CloseOk())
                wire.open_channel(1)
        brokers[0].fill([name], 5)
        assert brokers[1].ready(name) == winner


def test_vhosts_users_and_permissions_hold_on_every_node(cluster):
    one, two, three = apis(cluster)
    one.put("vhosts/shop")
    two.put("users/app", user("app"))
    three.put("permissions/shop/app", {**EVERYTHING, "configure": "^app"})
    for node in cluster:
        with Logins(node.url) as logins:
            logins.channel("app", "shop").queue_declare(f"app{node.id}", durable=True)
            with refused(403):
                logins.channel("app", "shop").queue_declare("other", durable=True)


@pytest.mark.parametrize("path", ["users/app", "vhosts/shop"])
def test_deleting_a_user_or_vhost_closes_its_connections_on_every_node(cluster, path):
    api = Api(cluster[2].http_url)
    api.put("vhosts/shop")
    api.put("users/app", user("app"))
    api.put("permissions/shop/app", EVERYTHING)
    with Logins(cluster[1].url) as one, Logins(cluster[3].url) as three:
        wires = [logins.wire("app", "shop") for logins in (one, three)]
        api.delete(path)
        for wire in wires:
            wire.expect_connection_error(320)


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_policy_reaches_the_queues_of_every_node(cluster, kind):
    brokers = cluster.brokers()
    queues = [broker.queue({**kind, **LOCAL}) for broker in brokers]
    Api(cluster[2].http_url).put("policies/%2F/cap", {"pattern": "", "definition": {"max-length": 2}})
    brokers[2].fill(queues, 5)
    assert [brokers[0].bodies(queue) for queue in queues] == [numbered(5)[-2:]] * 3


def test_definitions_that_every_node_is_started_with_are_loaded_once(new_cluster, tmp_path):
    queue = {"vhost": "/", "name": "jobs", "durable": True, "auto_delete": False, "arguments": QUORUM}
    definitions = {"vhosts": [{"name": "/"}], "users": [user("guest")], "permissions": [permission("guest", "/")]}
    cluster = new_cluster(flags=definitions_flags(tmp_path, {**definitions, "queues": [queue]})).start()
    cluster.broker(2).store(["jobs"], numbered(3))
    cluster.restart(1)
    cluster.broker(1).expect_bodies("jobs", numbered(3))


def test_the_catalog_outlives_the_death_of_every_node(cluster):
    broker, api = cluster.broker(2), Api(cluster[3].http_url)
    exchange = broker.exchange("topic", durable=True)
    for kind in {}, QUORUM:
        broker.queue(kind, bind=exchange, key="a.#")
    api.put("users/app", user("app"))
    api.put("policies/%2F/cap", {"pattern": "", "definition": {"max-length": 2}})
    before = in_order(api.get("definitions"))
    cluster.kill()
    assert [in_order(api.get("definitions")) for api in apis(cluster.start())] == [before] * 3


@pytest.mark.parametrize(("id", "how"), [(1, "stall"), (3, "reset")], ids=["leader-stall", "follower-reset"])
def test_a_minority_changes_nothing_and_then_learns_what_the_majority_did(new_cluster, id, how):
    cluster = new_cluster(proxied=True, peer_timeout=WATCHFUL).start()
    alone, other = cluster.broker(id), cluster.broker(2)
    queue, kept = alone.queue(LOCAL), alone.exchange("fanout", durable=True)
    changes = [
        spec.Exchange.Declare(exchange="refused", durable=True),
        spec.Exchange.Delete(exchange=kept),
        spec.Queue.Declare(queue="refused", durable=True),
        spec.Queue.Bind(queue=queue, exchange=kept),
    ]
    wires = [alone.wire() for _ in changes]
    cluster.partition(id, how=how)
    for wire, change in zip(wires, changes):
        wire.send(change)
        wire.flush()
    other.exchange("direct", name="agreed", durable=True)
    for wire in wires:
        wire.expect_connection_error(541, "majority")
    alone.store([queue], [b"its own classic queues work on"])

    cluster.heal()
    alone.until(lambda: alone.exists("agreed"))
    alone.exchange("direct", name="later", durable=True)
    for api in apis(cluster):
        definitions = api.get("definitions")
        assert sorted(names(definitions["exchanges"])) == sorted(["agreed", "later", kept])
        assert (names(definitions["queues"]), definitions["bindings"]) == ([queue], [])
    assert other.bodies(queue) == [b"its own classic queues work on"]


def test_a_node_that_missed_more_than_the_log_holds_gets_the_whole_catalog(cluster):
    gone = cluster.broker(3).exchange("direct", durable=True)
    cluster.stop(3)
    broker = cluster.broker(1)
    broker.ch.exchange_delete(gone)
    for _ in range(40):
        broker.exchange("direct", durable=True, arguments={"note": "x" * 50_000})
    cluster.start(3)
    one, _, three = (in_order(api.get("definitions")) for api in apis(cluster))
    assert len(three["exchanges"]) == 40 and three == one
