"""A node that was long away catches up. One whose folder is lost or damaged is rebuilt, and has no vote until then."""

import shutil

import pytest
from pika import spec

from cluster import LOCAL
from features import QUORUM
from storage import LITTLE_MEMORY, bulky, flip_byte
from waiting import until

BODIES = bulky(150)  # with LITTLE_MEMORY, most of them are in segments
LED_HERE = {**QUORUM, **LOCAL}
WATCH_S = 2  # many elections' time


def damage_message(pattern):
    def damage(node):
        body = next(body for body in BODIES if any(body in path.read_bytes() for path in node.folder.files(pattern)))
        path, at = node.folder.find(pattern, body)
        flip_byte(path, at + 1000)

    return damage


def damage_catalog(node):
    path, at = node.folder.find("cluster/*", b"jobs")
    flip_byte(path, at)


def remove(name):
    return lambda node: shutil.rmtree(node.data_dir / name)


HARMS = {
    "wiped": lambda node: node.wipe(),
    "journal": damage_message("journal/*"),
    "segment": damage_message("segments/*"),
    "catalog": damage_catalog,
    "no-journals": remove("journal"),
    "no-segments": remove("segments"),
    "no-catalog": remove("cluster"),
}


def with_backlog(cluster):
    """Every node has BODIES in the queue "jobs"."""
    broker = cluster.start().broker(1)
    broker.store([broker.queue(LED_HERE, name="jobs")], BODIES)
    until(lambda: all(node.holds(BODIES[-1]) and node.folder.files("segments/*") for node in cluster))
    return cluster


def test_a_node_that_missed_a_backlog_catches_up_and_can_lead_and_the_space_returns(new_cluster):
    cluster, bodies = new_cluster(flags=LITTLE_MEMORY).start(), bulky(1200)
    broker = cluster.broker(1)
    queue = broker.queue(LED_HERE)
    broker.store([queue], bodies[:100])
    cluster.kill(3)
    broker.store([queue], bodies[100:])
    wire, held = broker.hold(queue, 150)
    for event in held[1:]:
        wire.ack(event)
    wire.close()
    cluster.restart(1, 2).start(3)  # no log in memory reaches back that far
    cluster.force_to_lead(3, queue).expect_bodies(queue, [bodies[0], *bodies[150:], b"last"])
    cluster.start(1)
    until(lambda: all(node.folder.message_bytes() < sum(map(len, bodies)) / 4 for node in cluster))


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_node_is_rebuilt_and_can_lead(new_cluster, harm):
    cluster = with_backlog(new_cluster(flags=LITTLE_MEMORY))
    cluster.stop(1)
    HARMS[harm](cluster[1])
    cluster.start(1).force_to_lead(1, "jobs").expect_bodies("jobs", [*BODIES, b"last"])


def test_the_node_that_a_cluster_grew_from_is_rebuilt_too(new_cluster):
    cluster = new_cluster()
    cluster[1].id = None
    cluster[1].start()
    broker = cluster.broker(1)
    broker.store([broker.queue(QUORUM, name="jobs")], BODIES[:3])
    cluster.stop(1)
    cluster[1].id = 1
    cluster.start().wait_until_replicated("jobs")
    cluster.stop(1)
    for path in cluster[1].folder.files("cluster/*"):
        flip_byte(path, path.read_bytes().index(b"jobs"))
    cluster.start(1).force_to_lead(1, "jobs").expect_bodies("jobs", [*BODIES[:3], b"last"])


def test_every_node_is_wiped_in_turn(new_cluster):
    cluster = with_backlog(new_cluster(flags=LITTLE_MEMORY))
    for id in cluster.nodes:
        cluster.kill(id)
        cluster[id].wipe()
        cluster.start(id).wait_until_replicated("jobs")
    cluster.broker(1).expect_bodies("jobs", BODIES)


def test_damage_beside_a_classic_queue_takes_a_repair_which_keeps_that_queue(new_cluster):
    cluster = with_backlog(new_cluster(flags=LITTLE_MEMORY))
    node, broker = cluster[2], cluster.broker(2)
    broker.store([broker.queue(LOCAL, name="only-here")], [b"one", b"two"])
    cluster.stop(2)
    HARMS["journal"](node)
    before = node.folder.contents()
    node.check_refusal_to_start("journal/", "shardmq check", "--repair", "Never restore one node")
    status, report = node.folder.check()
    assert status > 0 and "backup" not in report
    assert node.folder.contents() == before
    status, report = node.folder.check("--repair")
    assert status == 0, report
    broker = cluster.start(2).force_to_lead(2, "jobs")
    broker.expect_bodies("jobs", [*BODIES, b"last"])
    broker.expect_bodies("only-here", [b"one", b"two"])


def test_check_finds_nothing_and_changes_nothing_in_the_folders_of_sound_nodes(new_cluster, ending):
    cluster = with_backlog(new_cluster(flags=LITTLE_MEMORY))
    getattr(cluster, ending)()
    for node in cluster:
        before = node.folder.contents()
        status, output = node.folder.check("--repair")
        assert status == 0 and "no damage" in output
        assert node.folder.contents() == before


@pytest.mark.parametrize("harm", ["wiped", "journal", "no-journals"])
@pytest.mark.parametrize("size", [3, 5])
def test_a_harmed_replica_and_a_stale_one_make_no_majority(new_cluster, size, harm):
    """Of five nodes enough are left for the catalog, so only the queue's own group stands in the way."""
    cluster = new_cluster(size, shards=[1]).start()
    broker = cluster.broker(1)
    broker.store([broker.queue(LED_HERE, name="jobs")], [b"on all three"])
    _, harmed, stale = until(lambda: len(ids := [n.id for n in cluster if n.holds(b"on all three")]) == 3 and ids)
    cluster.kill(stale)
    broker.store(["jobs"], BODIES[:3])
    cluster.kill(1)
    cluster.stop(harmed)
    HARMS[harm](cluster[harmed])

    for id in harmed, stale:
        cluster[id].start()
    cluster[stale].wait_for_log(message="linked with a peer", node=harmed)
    if size == 3:
        wire = cluster[stale].waiting_wire()
    else:
        cluster[harmed].wait_until_joined()
        wire = cluster.broker(cluster[stale].wait_until_joined().id).wire()
        wire.send(spec.Queue.Declare(queue="jobs", passive=True))
    wire.expect_silence(WATCH_S)
    wire.sock.close()

    cluster.start(1).broker(1).expect_bodies("jobs", [b"on all three", *BODIES[:3]])


def test_two_wiped_nodes_do_not_found_a_new_cluster_over_the_third(cluster):
    broker = cluster.broker(3)
    broker.store([broker.queue(QUORUM, name="jobs")], [b"the only copy"])
    until(lambda: cluster[3].holds(b"the only copy"))
    cluster.kill()
    for id in 1, 2:
        cluster[id].wipe()
    for node in cluster:
        node.start()
    for id in 2, 3:
        cluster[1].wait_for_log(message="linked with a peer", node=id)
    cluster[1].waiting_wire().expect_silence(WATCH_S)
    assert not any(node.joined for node in cluster)
    assert cluster[3].holds(b"the only copy")
