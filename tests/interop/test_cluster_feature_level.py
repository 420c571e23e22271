"""The feature level rises once every node supports it, and a node never skips what it cannot decode."""

import socket
import tarfile

import pika
import pytest
from pika import spec

from accounts import definitions_flags
from cluster import BASE_PORT, LOCAL, SETTLE_S
from management import Api, message, names
from operating import Operator
from peer import APPEND, CONTROLLER, PROPOSE, SNAPSHOT, UNDECODABLE, OldPeer, encode, greeting, read_exactly
from sandbox import DRIVER
from server import REPOSITORY
from waiting import until

QUEUE = 2  # the id of the queue "quorum" in the first release's folders
TO_CATALOG, TO_QUEUE = encode(0), encode(3, QUEUE)  # what a note has before its Raft message
PROTECTION = "vhosts/%2F/deletion/protection"  # which needs level 2
BAD_PACKET = "closing the link with a peer that has sent a bad packet"


@pytest.fixture
def released(new_cluster):
    """Not yet started, on the folders of the first release."""
    cluster = new_cluster(shards=[1, 2, 3])
    with tarfile.open(REPOSITORY / "tests/formats/4-cluster/data.tar.gz") as archive:
        archive.extractall(cluster.folder, filter="data")
    return cluster


def versions_of(cluster, id):
    with socket.create_connection((cluster.host, BASE_PORT + id)) as caller:
        caller.sendall(greeting(1, 1))
        return tuple(read_exactly(caller, 16)[12::2])


def test_the_level_rises_with_the_last_node_and_never_falls(released):
    operator = Operator(released.start(1, 2))
    with OldPeer(released, 3, called=1), OldPeer(released, 3, called=2):
        until(lambda: operator.nodes(1, "supported_feature_level") == {1: 2, 2: 2, 3: 1}, SETTLE_S)
        assert operator.nodes(1, "io_driver") == {1: DRIVER, 2: DRIVER, 3: None}
        assert "level 1; node 3 needs an upgrade" in operator.commands(1)("cluster", "status")
        assert versions_of(released, 1) == (1, 2)
        operator.api(2).refused(400, "POST", PROTECTION, {}, "needs feature level 2", "node 3 runs an older release")
        queue = released.broker(1).queue(LOCAL)
        operator.api(2).refused(400, "POST", f"queues/%2F/{queue}/convert", {"to": "quorum"}, "needs feature level 2")
        operator.api(2).refused(400, "GET", f"queues/%2F/{queue}/delayed", None, "needs feature level 2")
        operator.api(2).refused(400, "GET", f"queues/%2F/{queue}/messages?search=1", None, "needs feature level 2")
        assert not any("id" in row for row in operator.api(2).get(f"queues/%2F/{queue}/messages"))
        operator.api(2).refused(400, "PUT", f"queues/%2F/{queue}/pause", None, "needs feature level 2")
        operator.api(2).refused(400, "PUT", "vhosts/%2F", {"tracing": True}, "needs feature level 2")
        operator.api(2).put("vhosts/%2F", {"tracing": False})
        assert operator.api(2).get(f"queues/%2F/{queue}/publishers") == []
        operator.api(2).refused(400, "PUT", "user-limits/guest/max-publish-rate", {"value": 1}, "needs feature level 2")
        # The release would read a negative limit as a huge one, so it is cleared, as the release does it.
        operator.api(2).put("parameters/vhost-limits/%2F/limits", {"value": {"max-queues": -1}})
        operator.api(2).put("vhost-limits/%2F/max-connections", {"value": -1})
        assert operator.api(2).get("vhost-limits/%2F") == []
        quoted = {"pattern": r"\Qa\E", "definition": {"max-length": 1}}
        operator.api(2).refused(400, "PUT", "policies/%2F/quoted", quoted, "needs feature level 2")
    until(lambda: all(3 not in released[id].links() for id in (1, 2)), SETTLE_S)
    assert "level 1; node 3 is out of reach" in operator.commands(2)("cluster", "status")

    released[3].wipe()
    released.start(3)
    for id in 1, 2, 3:
        operator.expect(id, "cluster", feature_level=2)
    operator.api(2).post(PROTECTION, {})
    assert operator.metric(3, "shardmq_cluster_feature_level") == 2

    released.kill()
    for id in 1, 3:  # one has the change in its log, and the other may have it in a snapshot
        released[id].start()
        assert versions_of(released, id) == (2, 2)
        released[id].wait_for_cause("supports feature level 1 at most", "upgrade the peer")
        released.stop(id)


def test_definitions_that_need_the_level_wait_with_the_policies_below_them(released, tmp_path):
    def policy(name, priority, definition):
        return {"vhost": "new", "name": name, "pattern": f"^q|{name}", "priority": priority, "definition": definition}

    definitions = {
        "vhosts": [{"name": "new", "protected_from_deletion": True}],
        "policies": [
            policy("above", 2, {"max-length": 5}),
            policy("shield", 1, {"federation-upstream-set": "all"}),
            policy("below", 0, {"message-ttl": 0}),
        ],
    }

    def loaded():
        api = Api(released[1].http_url)
        return sorted(names(api.get("policies/new"))), api.get("vhosts/new")["protected_from_deletion"]

    released[1].flags = [*released[1].flags, *definitions_flags(tmp_path, definitions)]
    operator = Operator(released.start(1, 2))
    assert loaded() == (["above"], False)
    for name in "policy 'shield'", "policy 'below'", "the protection of vhost 'new'":
        assert any(name in entry.get("definition", "") for entry in released[1].log)
    released.start(3)
    operator.expect(1, "cluster", feature_level=2)
    released.stop(1)
    released.start(1)
    assert loaded() == (["above", "below", "shield"], True)


def test_work_queues_wait_for_the_level(released, tmp_path):
    delayed, grouped = {"x-delayed-type": "direct"}, {"x-group-by": "routing-key"}
    definitions = {
        "exchanges": [{"vhost": "/", "name": "x", "type": "x-delayed-message", "arguments": delayed}],
        "queues": [{"vhost": "/", "name": "plain"}, {"vhost": "/", "name": "grouped", "arguments": grouped}],
        "bindings": [
            {"vhost": "/", "source": source, "destination": queue, "destination_type": "queue"}
            for source, queue in [("x", "plain"), ("amq.direct", "grouped")]
        ],
    }
    released[1].flags = [*released[1].flags, *definitions_flags(tmp_path, definitions)]
    operator = Operator(released.start(1, 2))
    api, broker, cause = operator.api(1), released.broker(1), "node 3 runs an older release"
    assert [api.status("GET", path) for path in ("queues/%2F/plain", "queues/%2F/grouped")] == [200, 404]
    with OldPeer(released, 3, called=1), OldPeer(released, 3, called=2):
        until(lambda: operator.nodes(1, "supported_feature_level")[3] == 1, SETTLE_S)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=f"406.*{cause}"):
            broker.channel().exchange_declare("x", "x-delayed-message", arguments=delayed)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=f"406.*{cause}"):
            broker.channel().queue_declare("grouped", arguments=grouped)
        policy = {"pattern": "^plain$", "apply-to": "queues", "definition": {"ack-timeout": 1000}}
        api.refused(400, "PUT", "policies/%2F/p", policy, cause)
        later = message("plain", headers={"x-deliver-after": 60_000})
        api.refused(400, "POST", "exchanges/%2F/amq.default/publish", later, cause)

        broker.ch.queue_declare("plain", durable=True, arguments={"x-ack-timeout": "ignored"})
        wire = broker.wire()
        wire.consume("plain", no_ack=True)
        for value in 1, "tomorrow":
            wire.publish("", "plain", b"now", headers={"x-deliver-at": value})
            assert wire.expect(spec.Basic.Deliver).body == b"now"
        wire.publish("", "plain", b"later", headers={"x-deliver-after": 60_000})
        wire.expect_channel_error(406, cause)

    released.start(3)
    operator.expect(1, "cluster", feature_level=2)
    api.post("definitions", definitions)
    api.put("policies/%2F/p", policy)
    api.refused(400, "PUT", "policies/%2F/p", policy | {"definition": {"delayed-retry-type": "all"}}, "retry-min")


def test_a_new_cluster_begins_at_the_current_level_and_a_single_broker_founds_no_other(new_cluster):
    cluster = new_cluster(2)
    cluster[1].id = None
    cluster[1].start()
    cluster.broker(1).store([cluster.broker(1).queue(name="own")], [b"kept"])
    cluster.stop(1)
    cluster[1].id = 1
    for node in cluster:
        node.start()
        assert versions_of(cluster, node.id) == ((2, 2) if node.id == 1 else (1, 2))
        node.stop()
    cluster.start()
    assert [Api(node.http_url).get("cluster")["feature_level"] for node in cluster] == [2, 2]
    assert not any("has risen" in node.output for node in cluster)


def check_stop(node, *words):
    """Nothing may be taken for damage, as a rebuild would drop what a later release can read."""
    assert node.wait() > 0
    assert all(word in node.output for word in words), node.tail()
    assert node.folder.files("rebuild") + node.folder.files("damaged/**/*") == []


@pytest.mark.parametrize(
    ("port", "prefix", "owner"),
    [(CONTROLLER, TO_CATALOG, "the catalog"), (0, TO_QUEUE, f"queue {QUEUE}")],
    ids=["catalog", "queue"],
)
def test_a_committed_entry_that_cannot_be_decoded_stops_the_node_at_every_start(released, port, prefix, owner):
    node = released[1].start()
    with OldPeer(released, 3, called=1) as peer:
        peer.commit(port, prefix, UNDECODABLE)
        check_stop(node, "cannot decode committed entry", owner, "later release")
    check_stop(node.spawn(), "cannot decode", owner)
    assert not any(entry.get("message") == "ready" for entry in node.log)


def test_a_snapshot_that_cannot_be_decoded_stops_the_node_and_is_not_stored(released):
    for port, note, words in [
        (CONTROLLER, TO_CATALOG, "snapshot of the catalog"),
        (0, TO_QUEUE, f"snapshot of queue {QUEUE} from node 3"),
        (0, None, f"snapshot of queue {QUEUE} from node 3"),
    ]:
        node = released[1].start()
        with OldPeer(released, 3, called=1) as peer:
            snapshot = peer.raft_message(SNAPSHOT, term=1000, index=1000, snapshot=UNDECODABLE)
            chunk = encode(4, QUEUE, peer.other_replica, 1, UNDECODABLE)
            peer.send(port, note + snapshot if note else chunk)
            check_stop(node, "cannot decode", words)
    assert released.start().broker(1).bodies("quorum")[-1] == b"in the journal"


def test_a_bad_packet_closes_its_link_and_nothing_of_it_is_applied(released):
    node = released[1].start()
    for port, packet, cause in [
        # The first note alone would stop the node.
        (0, lambda it: encode(4, QUEUE, it.other_replica, 1, UNDECODABLE) + UNDECODABLE, "cannot be decoded"),
        (CONTROLLER, lambda _: UNDECODABLE, "cannot be decoded"),
        (CONTROLLER - 1, lambda _: UNDECODABLE, "cannot be decoded"),
        (CONTROLLER, lambda it: TO_CATALOG + it.raft_message(PROPOSE, entry=UNDECODABLE), "decoded or applied"),
        (CONTROLLER, lambda it: TO_CATALOG + it.raft_message(PROPOSE), "without entries"),
        (0, lambda it: TO_QUEUE + it.raft_message(APPEND, 1000, index=1000, commit=1000), "follow no entry"),
    ]:
        seen = len(node.log)
        with OldPeer(released, 3, called=1) as peer:
            peer.send(port, packet(peer))
            list(peer.packets())
        until(lambda seen=seen: any(it.get("message") == "lost the link with a peer" for it in node.log[seen:]))
        assert [cause in it["cause"] for it in node.log[seen:] if it.get("message") == BAD_PACKET] == [True]
    node.check_alive()
