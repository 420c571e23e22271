"""A node that is set up wrongly is refused with the cause, and harms neither its own folder nor the cluster."""

import contextlib
import os
import socket
import struct

import pytest
import trustme

from cluster import BASE_PORT, LOCAL, SECRET
from features import QUORUM
from wire import PROTOCOL_HEADER

THREE = "1=127.0.0.1:1,2=127.0.0.1:2,3=127.0.0.1:3"
COMPLETE = "--node-id", "1", "--peers", THREE, "--cluster-secret-file", "secret"


def store(broker):
    for name, kind in ("classic", LOCAL), ("quorum", QUORUM):
        broker.store([broker.queue(kind, name=name)], [b"kept"])


def check_stored(broker):
    for name in "classic", "quorum":
        broker.store([name], [b"later"])
        broker.expect_bodies(name, [b"kept", b"later"])


def check_refusal(node, *words):
    """The node must not start, and must leave its folder as it is."""
    before = node.folder.contents()
    node.check_refusal_to_start(*words)
    assert node.folder.contents() == before


def check_expulsion(node, *words):
    """The node starts, hears that the cluster will not have it, and ends."""
    assert node.spawn().wait() > 0
    assert not node.joined
    assert all(word in node.output for word in words), node.tail()


def check_no_link(node, *words):
    node.start().wait_for_cause(*words)
    assert not node.joined
    assert not any(entry.get("message") == "linked with a peer" for entry in node.log)


@pytest.fixture
def used(cluster):
    """Node 3 has a classic queue and a replica, each with a message."""
    store(cluster.broker(3))
    return cluster


@pytest.mark.parametrize(
    ("id", "peers", "words"),
    [
        ("1", "1=127.0.0.1:1,1=127.0.0.1:2", ["duplicate node id", "1"]),
        ("1", "1=127.0.0.1:1,2=127.0.0.1:1", ["127.0.0.1:1", "both node 1 and node 2"]),
        ("4", THREE, ["no entry for node 4"]),
        ("0", THREE, ["--node-id", "1 to 255"]),
        ("256", THREE, ["--node-id", "1 to 255"]),
        ("one", THREE, ["--node-id", "1 to 255"]),
        ("1", "127.0.0.1:1", ["--peers", "ID=HOST:PORT"]),
        ("1", "1=127.0.0.1:1,", ["--peers"]),
        ("1", "1=127.0.0.1:1,x=127.0.0.1:2", ["--peers", "1 to 255"]),
        ("1", "1=127.0.0.1", ["--peers", "expected an address"]),
        ("1", "1=127.0.0.1:0", ["--peers"]),
        ("1", "1=127.0.0.1:65536", ["--peers"]),
        ("1", "1=:25672", ["--peers"]),
        ("1", "1=127.0.0.1:1 2=127.0.0.1:2", ["--peers"]),
        ("1", "1=tcp://127.0.0.1:1", ["--peers"]),
    ],
)
def test_malformed_ids_and_peers_are_refused(new_cluster, id, peers, words):
    node = new_cluster(1)[1]
    node.id, node.flags = None, ["--node-id", id, "--peers", peers, "--cluster-secret-file", node.secret_file]
    check_refusal(node, *words)


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        (["--node-id", "1", "--cluster-secret-file", "secret"], "--peers"),
        (["--node-id", "1", "--peers", THREE], "--cluster-secret-file"),
        (["--peers", THREE, "--cluster-secret-file", "secret"], "--node-id"),
        ([*COMPLETE, "--cluster-tls-cert", "own.pem", "--cluster-tls-ca", "ca.pem"], "--cluster-tls-key"),
        ([*COMPLETE, "--cluster-tls-ca", "ca.pem", "--cluster-tls-key", "own.pem"], "--cluster-tls-cert"),
    ],
)
def test_a_part_of_the_settings_does_not_start_a_broker_on_its_own(new_server, flags, missing):
    server = new_server(flags=flags)
    server.check_refusal_to_start(missing)
    assert list(server.data_dir.iterdir()) == []


@pytest.mark.parametrize(
    ("env", "content", "words"),
    [
        ({"SHARDMQ_NODE_ID": "0"}, "", ["SHARDMQ_NODE_ID", "1 to 255"]),
        ({"SHARDMQ_PEERS": "1"}, "", ["SHARDMQ_PEERS", "ID=HOST:PORT"]),
        ({"SHARDMQ_PEERS": THREE}, 'cluster-secret-file = "secret"', ["SHARDMQ_PEERS", "node-id"]),
        ({}, "node-id = 300", ["shardmq.toml, line 1", "1 to 255"]),
        ({}, 'peers = ["1"]', ["shardmq.toml, line 1", "ID=HOST:PORT"]),
        ({}, "node-id = 1", ["peers"]),
    ],
)
def test_an_error_in_a_variable_or_the_file_is_refused_too(new_server, tmp_path, env, content, words):
    (tmp_path / "shardmq.toml").write_text(content)
    server = new_server(flags=["--config", tmp_path / "shardmq.toml"], env=env)
    server.check_refusal_to_start(*words)
    assert list(server.data_dir.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"", "is empty"), (b"\xef\xbb\xbf \r\n", "is empty"), (b"\x80\x81" * 16, "not text")],
    ids=["missing", "empty", "blank", "binary"],
)
def test_an_unusable_secret_file_is_refused(new_cluster, tmp_path, content, cause):
    node = new_cluster()[1]
    node.secret_file = tmp_path / "secret"
    if content is not None:
        node.secret_file.write_bytes(content)
    check_refusal(node, str(node.secret_file), cause)


def test_a_wrong_secret_gets_no_link(used, tmp_path):
    used.stop(3)
    node = used[3]
    node.secret_file = tmp_path / "secret"
    node.secret_file.write_text(SECRET + "!")
    check_no_link(node, "wrong cluster secret")
    used[1].wait_for_cause("wrong cluster secret")
    assert SECRET not in node.output + used[1].output
    used.stop(3)
    node.secret_file = used.secret_file
    check_stored(used.start(3).broker(1))


def test_a_second_process_at_a_nodes_address_is_refused(used):
    check_refusal(used.outsider(3), used.address(3), "node 3", "node id")
    check_stored(used.broker(1))


@pytest.mark.parametrize("id", [1, 3])
def test_a_second_process_with_a_nodes_id_is_refused(new_cluster, id):
    cluster = new_cluster().start()
    store(cluster.broker(id))
    twin = cluster.outsider(id)
    twin.peers[id], twin.peer_timeout = cluster.address(9), "1s"
    check_expulsion(twin, "duplicate node id", f"node {id}")
    assert not any(entry.get("message") == "lost the link with a peer" for node in cluster for entry in node.log)
    check_stored(cluster.broker(2))


def test_a_node_of_another_cluster_gets_no_link(used, new_cluster):
    other = new_cluster().start()
    other.broker(3).store([other.broker(3).queue(LOCAL, name="classic")], [b"its own"])
    other.stop(3)
    used.stop(3)
    stray, peers = other[3], other[3].peers
    stray.peers = used[3].peers
    check_no_link(stray, "different clusters")
    used[1].wait_for_cause("different clusters")
    stray.stop()
    stray.peers = peers
    other.start(3).broker(1).expect_bodies("classic", [b"its own"])
    check_stored(used.start(3).broker(1))


def test_another_nodes_folder_is_refused(used, ending):
    getattr(used, ending)(2, 3)
    used[2].data_dir, used[3].data_dir = used[3].data_dir, used[2].data_dir
    check_refusal(used[2], "data folder of node 3", "this is node 2")
    check_refusal(used[3], "data folder of node 2", "this is node 3")
    used[2].data_dir, used[3].data_dir = used[3].data_dir, used[2].data_dir
    check_stored(used.start(2, 3).broker(1))


def test_a_nodes_folder_is_refused_without_the_cluster_flags(used, ending):
    getattr(used, ending)(3)
    used[3].id = None
    check_refusal(used[3], "node 3 of a cluster", "--node-id")
    used[3].id = 3
    check_stored(used.start(3).broker(1))


def test_peers_with_swapped_addresses_get_no_link(used):
    used.stop(3)
    peers = used[3].peers
    used[3].peers = {**peers, 1: peers[2], 2: peers[1]}
    check_no_link(used[3], "node 2 answers at the address of node 1")
    used[3].peers = peers
    check_stored(used.restart(3).broker(1))


def fill_alone(cluster, node):
    """Leaves data in the folder as a broker on its own does."""
    id, node.id = node.id, None
    node.start()
    store(cluster.broker(id))
    cluster.stop(id)
    node.id = id


def check_alone(cluster, node):
    id, node.id = node.id, None
    node.start()
    check_stored(cluster.broker(id))


def test_a_joiner_with_data_of_its_own_is_refused_and_keeps_it(cluster):
    cluster.stop(3)
    cluster[3].wipe()
    fill_alone(cluster, cluster[3])
    check_expulsion(cluster[3], "node 3 has data", "--data-dir")
    check_alone(cluster, cluster[3])
    with cluster.broker(1).channel_error(404) as channel:
        channel.queue_declare("classic", passive=True)


def test_two_founders_with_data_found_nothing_and_keep_it(new_cluster):
    cluster = new_cluster()
    for id in 1, 2:
        fill_alone(cluster, cluster[id])
    for id in 1, 3:
        cluster[id].start()
    check_expulsion(cluster[2], "node 2 has data", "--data-dir")
    assert not cluster[1].joined
    cluster.stop(1, 3)
    for id in 1, 2:
        check_alone(cluster, cluster[id])


def test_a_node_that_was_not_added_gets_no_link(used):
    check_no_link(used.outsider(4), "node 4 is not a member", "shardmq cluster add")
    used[1].wait_for_cause("node 4 is not a member")
    check_stored(used.broker(1))


@pytest.mark.parametrize("id", [1, 2])
def test_tls_on_one_side_gets_no_link(new_cluster, id):
    cluster = new_cluster(2)
    cluster.use_tls(cluster[id], trustme.CA())
    cluster[3 - id].start()
    check_no_link(cluster[id], "TLS")
    cluster[3 - id].wait_for_cause("TLS")


@pytest.mark.parametrize("flaw", ["authority", "host"])
def test_a_called_node_must_have_a_certificate_for_its_host(new_cluster, flaw):
    """The call of the higher id becomes the link. The caller is proved by the secret, which is tied to the session."""
    cluster, ca = new_cluster(2), trustme.CA()
    wrong = {"ca": trustme.CA(), "trusted": ca} if flaw == "authority" else {"ca": ca, "host": "other.example"}
    cluster.use_tls(cluster[1], **wrong)
    cluster.use_tls(cluster[2], ca)
    cluster[1].start()
    check_no_link(cluster[2], "TLS", "certificate")
    cluster[1].waiting_wire().expect_silence(1)


def test_a_good_certificate_does_not_make_up_for_a_wrong_secret(new_cluster, tmp_path):
    cluster, ca = new_cluster(2), trustme.CA()
    for node in cluster:
        cluster.use_tls(node, ca)
    cluster[2].secret_file = tmp_path / "secret"
    cluster[2].secret_file.write_text(SECRET + "!")
    cluster[1].start()
    check_no_link(cluster[2], "wrong cluster secret")


def test_garbage_on_the_peer_port_is_turned_away(used):
    greeting = b"shardmq-peer" + struct.pack("<HH", 2, 2) + bytes(32)
    for garbage, cause in [
        (PROTOCOL_HEADER, "not a shardmq node"),
        (b"GET / HTTP/1.1\r\n\r\n", "not a shardmq node"),
        (b"s" + os.urandom(100_000), "not a shardmq node"),
        (b"shardmq-peer" + struct.pack("<HH", 900, 901) + bytes(32), "protocol versions 900"),
        (b"shardmq-peer" + struct.pack("<HH", 1, 1) + bytes(32), "supports feature level 1 at most"),
        (greeting + bytes(100_000), "TLS"),
    ]:
        with socket.create_connection((used.host, BASE_PORT + 1)) as caller, contextlib.suppress(ConnectionError):
            caller.sendall(garbage)
            while caller.recv(1000):
                pass
        used[1].wait_for_cause(cause)
    assert not any(entry.get("message") == "lost the link with a peer" for entry in used[1].log)
    check_stored(used.broker(1))


def test_callers_that_say_nothing_do_not_keep_a_node_out(used):
    used.stop(3)
    with contextlib.ExitStack() as callers:
        for id in [1, 2] * 10:
            callers.enter_context(socket.create_connection((used.host, BASE_PORT + id)))
        check_stored(used.start(3).broker(1))
