"""Founding a cluster, restarting it, and the shapes that it can have."""

import codecs

import pytest
import trustme
from pika import spec

from accounts import Logins, user
from client import numbered
from cluster import LOCAL, SECRET
from features import QUORUM
from management import EVERYTHING, Api
from storage import LITTLE_MEMORY, bulky


def check_traffic(cluster, body=b"m"):
    brokers = cluster.brokers()
    queue = brokers[0].queue(QUORUM)
    for broker in brokers:
        broker.store([queue], [body])
    brokers[-1].expect_bodies(queue, [body] * len(brokers))


def test_clients_wait_until_every_node_is_up_for_the_first_time(new_cluster):
    cluster = new_cluster()
    for id in 1, 2:
        cluster[id].start().wait_for_cause("waiting for node 3", cluster.address(3))
    wire = cluster[1].waiting_wire()
    wire.expect_silence(0.5)
    cluster.start(3)
    wire.expect(spec.Connection.Start)


def test_clients_of_a_restarted_node_wait_for_a_majority(cluster):
    cluster.stop()
    wire = cluster[2].start().waiting_wire()
    wire.expect_silence(0.5)
    cluster.start(3)
    wire.expect(spec.Connection.Start)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_clusters_of_other_sizes_keep_their_messages_through_a_crash(new_cluster, size):
    cluster = new_cluster(size).start()
    queues = [broker.queue({**kind, **LOCAL}) for broker in cluster.brokers() for kind in ({}, QUORUM)]
    cluster.broker(1).store(queues, numbered(5))
    cluster.kill()
    broker = cluster.start().broker(size)
    for queue in queues:
        broker.expect_bodies(queue, numbered(5))


def test_a_queue_with_five_replicas_outlives_two_nodes(new_cluster):
    cluster = new_cluster(5, shards=[1]).start()
    broker = cluster.broker(1)
    queue = broker.queue({**QUORUM, **LOCAL, "x-quorum-initial-group-size": 5})
    broker.store([queue], [b"before the deaths"])
    broker.until(lambda: all(node.holds(b"before the deaths") for node in cluster))
    cluster.kill(1, 2)
    cluster.broker(3).store([queue], [b"after"])
    cluster.broker(5).expect_bodies(queue, [b"before the deaths", b"after"])


def test_nodes_restart_with_other_shard_counts(new_cluster, ending):
    cluster, bodies = new_cluster(flags=LITTLE_MEMORY).start(), bulky(20)
    broker = cluster.broker(1)
    queues = [broker.queue(kind) for kind in ({}, QUORUM) for _ in range(6)]
    broker.store(queues, bodies[:10])
    for node in cluster:
        getattr(cluster, ending)(node.id)
        node.shards = 4 - node.shards or 2
        cluster.start(node.id)
    cluster.broker(2).store(queues, bodies[10:])
    getattr(cluster, ending)()
    for node in cluster:
        node.shards += 1
    broker = cluster.start().broker(3)
    for queue in queues:
        broker.expect_bodies(queue, bodies)


@pytest.mark.parametrize("id", [1, 3])
def test_a_single_broker_becomes_a_member_with_its_data(new_cluster, id):
    cluster, bodies = new_cluster(flags=LITTLE_MEMORY), bulky(100)
    cluster[id].id = None
    api, broker = Api(cluster[id].start().http_url), cluster.broker(id)
    api.put("users/app", user("app"))
    api.put("permissions/%2F/app", EVERYTHING)
    classic, quorum = (broker.queue(kind, bind="amq.fanout") for kind in ({}, QUORUM))
    broker.store([classic, quorum], bodies)
    broker.get(quorum)
    cluster.stop(id)

    cluster[id].id = id
    other = cluster.start()[2]
    with Logins(other.url) as logins:
        logins.channel("app", "/").basic_publish("amq.fanout", "", b"new")
    cluster.broker(2).expect_bodies(classic, [*bodies, b"new"])
    cluster.wait_until_replicated(quorum)
    cluster.kill(id)
    cluster.broker(2).expect_bodies(quorum, [*bodies[1:], b"new"])


@pytest.mark.parametrize("has_certificates", [False, True], ids=["generated", "given"])
def test_the_secret_never_travels_and_tls_hides_the_messages(new_cluster, has_certificates):
    cluster, ca, overheard = new_cluster(proxied=True), trustme.CA(), bytearray()
    for node in cluster if has_certificates else []:
        cluster.use_tls(node, ca)
    for proxy in cluster.proxies.values():
        proxy.overheard = overheard
    check_traffic(cluster.start(), b"confidential")
    assert b"shardmq-peer" in overheard or has_certificates
    assert b"confidential" not in overheard
    assert SECRET.encode() not in overheard
    cluster.kill(3)
    check_traffic(cluster.start(3), bytes(1 << 20))


def test_a_secret_is_the_same_however_an_editor_saved_it(new_cluster, tmp_path):
    cluster, secret = new_cluster(4, shards=[1]), SECRET.encode()
    for id, content in (2, secret + b"\n"), (3, secret + b"\r\n"), (4, codecs.BOM_UTF8 + secret + b"\r\n\r\n"):
        cluster[id].secret_file = tmp_path / str(id)
        cluster[id].secret_file.write_bytes(content)
    check_traffic(cluster.start())


def test_the_settings_can_be_variables_or_in_the_file(new_cluster):
    cluster = new_cluster()
    peers = [f"{id}={address}" for id, address in cluster[1].peers.items()]
    cluster[2].id = cluster[3].id = None
    cluster[2].env = {
        "SHARDMQ_NODE_ID": "2",
        "SHARDMQ_PEERS": ", ".join(peers),
        "SHARDMQ_CLUSTER_SECRET_FILE": str(cluster.secret_file),
        "SHARDMQ_PEER_TIMEOUT": "20s",
    }
    path = cluster.folder / "shardmq.toml"
    path.write_text(f'node-id = 3\npeers = {peers}\ncluster-secret-file = "secret"\npeer-timeout = "20s"\n')
    cluster[3].flags = "--config", path
    check_traffic(cluster.start())
