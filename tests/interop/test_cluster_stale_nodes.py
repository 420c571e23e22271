"""A node that may have missed changes does nothing by its old catalog that cannot be undone."""

import time

import pytest
from pika import spec

from accounts import password_of, user
from client import numbered
from cluster import CUT_OFF, LOCAL, SETTLE_S
from features import QUORUM, confirming
from management import EVERYTHING, TAKE, message
from operating import Operator
from waiting import until

RULE_S = 5  # of a policy's time limit; the steps that must come before it take milliseconds


def set_policy(api, **definition):
    api.put("policies/%2F/rule", {"pattern": "", "definition": definition})


def wait_out_rule(since):
    time.sleep(max(0, since + RULE_S + 0.5 - time.monotonic()))


def check_nacked(wire, queue):
    wire.publish("", queue, b"refused")
    assert wire.poll(2 * SETTLE_S).is_a(spec.Basic.Nack)


@pytest.fixture
def trio(new_cluster):
    """A cluster, with the catalog's leader and the two other nodes."""
    cluster = new_cluster(proxied=True).start()
    leader = until(lambda: [id for id, leads in Operator(cluster).nodes(1, "catalog_leader").items() if leads])[0]
    return cluster, leader, *cluster.others(leader)


def test_a_node_that_reaches_all_but_the_catalogs_leader_gives_up_its_leads(trio):
    cluster, leader, stale, third = trio
    operator = Operator(cluster)
    queue = operator.declare(stale, "jobs", QUORUM)
    set_policy(operator.api(leader), **{"max-length": 1})
    operator.wait_until_whole()
    cluster.sever(leader, stale)
    operator.api(leader).delete("policies/%2F/rule")

    until(lambda: operator.api(stale).get("cluster")["has_majority"] is False, SETTLE_S)
    assert operator.check(stale, "ready-to-serve-clients")[0] == 503
    until(lambda: operator.api(third).get("queues/{v}/jobs")["leader"] in operator.names(leader, third), SETTLE_S)
    cluster.broker(third).store([queue], numbered(3))
    cluster.heal()
    until(lambda: operator.check(stale, "ready-to-serve-clients")[0] == 200, SETTLE_S)
    cluster.broker(stale).expect_bodies(queue, numbered(3))


def test_it_confirms_nothing_for_a_queue_that_has_been_declared_anew(trio):
    cluster, leader, stale, third = trio
    queue, publisher = cluster.broker(third).queue(LOCAL), confirming(cluster.broker(stale))
    cluster.sever(leader, stale)
    broker = cluster.broker(leader)
    broker.ch.queue_delete(queue)
    broker.queue(LOCAL, name=queue)
    check_nacked(publisher, queue)


def test_a_minority_that_has_most_of_a_queues_replicas_confirms_nothing(new_cluster):
    cluster = new_cluster(5, proxied=True, shards=[1]).start()
    broker = cluster.broker(1)
    queue, publisher = broker.queue({**QUORUM, **LOCAL}), confirming(broker)
    broker.store([queue], [b"on all three"])
    _, mate, _ = until(lambda: len(ids := [n.id for n in cluster if n.holds(b"on all three")]) == 3 and ids)
    cluster.partition(1, mate)
    for id in 1, mate:
        cluster[id].wait_for_log(seconds=SETTLE_S, message=CUT_OFF)
    check_nacked(publisher, queue)
    cluster.heal()
    broker.expect_bodies(queue, [b"on all three"])


def test_a_node_that_is_cut_off_expires_no_queue(new_cluster):
    cluster = new_cluster(proxied=True).start()
    api, home = Operator(cluster).api(1), cluster.broker(3)
    queue, consumer = home.queue(LOCAL), home.wire()
    home.store([queue], [b"kept"])
    consumer.consume(queue)
    set_policy(api, expires=1000)
    cluster.partition(3)
    cluster[3].wait_for_log(seconds=SETTLE_S, message=CUT_OFF)
    consumer.close()
    api.delete("policies/%2F/rule")
    home.wire().expect_silence(6)  # no queue expires in its first 5 s

    cluster.heal()
    cluster[3].wait_for_log(seconds=SETTLE_S, message="in touch with the catalog's leader again")
    home.expect_bodies(queue, [b"kept"])


def test_a_restarted_node_drops_nothing_by_a_policy_that_has_been_removed(cluster):
    api, home = Operator(cluster).api(1), cluster.broker(3)
    queue = home.queue(LOCAL)
    set_policy(api, **{"message-ttl": 1000 * RULE_S})
    home.store([queue], [b"kept"])
    stored_at = time.monotonic()
    cluster.kill(3)
    api.delete("policies/%2F/rule")
    wait_out_rule(stored_at)
    cluster.start(3).broker(3).expect_bodies(queue, [b"kept"])


def test_a_queue_does_not_expire_while_its_node_waits_for_the_others(cluster):
    home = cluster.broker(3)
    queue = home.queue({**LOCAL, "x-expires": 1000 * RULE_S})
    home.store([queue], [b"kept"])
    cluster.kill()
    cluster[3].start()
    wait_out_rule(time.monotonic())
    cluster.start(1).broker(3).expect_bodies(queue, [b"kept"])


def test_a_node_that_has_not_joined_takes_no_orders(cluster):
    operator = Operator(cluster)
    cluster.broker(3).store([operator.declare(3, "jobs")], [b"kept"])
    operator.api(1).put("users/gone", user("gone", "administrator"))
    operator.api(1).put("permissions/%2F/gone", EVERYTHING)
    cluster.stop(3)
    operator.api(1).delete("users/gone")
    cluster.stop(1, 2)
    cluster[3].start()

    api = operator.api(3, login=("gone", password_of("gone")))
    for method, path, body in [
        ("DELETE", "queues/{v}/jobs/contents", None),
        ("POST", "queues/{v}/jobs/get", TAKE),
        ("POST", "exchanges/{v}/amq.default/publish", message("jobs")),
        ("PUT", "vhosts/other", None),
    ]:
        api.refused(503, method, path, body, "has not joined")
    cluster.start(1).broker(3).expect_bodies("jobs", [b"kept"])
