"""`shardmq cluster recover` turns a survivor's folder into a single broker's."""

import contextlib
import shutil

import pytest

from cluster import LOCAL, SETTLE_S
from features import QUORUM
from ledger import Publisher, parse
from manage import Commands
from management import EVERYTHING, Api
from storage import LITTLE_MEMORY, StoringBroker, bulky, flip_byte
from test_formats import unpack
from volume import MIB, Volume
from waiting import until

LED_HERE = {**QUORUM, **LOCAL}
OFFLINE = Commands("http://localhost:1")


def recover(node, *flags):
    return OFFLINE.run("cluster", "recover", "--data-dir", node.data_dir, "--yes", *flags)


def run_alone(node):
    node.id = None
    return StoringBroker(node.start())


def test_a_survivor_has_every_message_that_was_confirmed_with_it(new_cluster):
    cluster = new_cluster(flags=LITTLE_MEMORY).start()
    one, two = cluster.broker(1), cluster.broker(2)
    queues = [one.queue(LED_HERE, name="followed"), two.queue(LED_HERE, name="led"), two.queue(LOCAL, name="classic")]
    one.queue(LOCAL, name="elsewhere")
    one.queue(LED_HERE, name="backlog")
    one.ch.queue_bind("elsewhere", "amq.fanout")
    one.store(["backlog", "elsewhere"], bulky(100))
    api = Api(cluster[1].http_url)
    api.put("users/kept", {"password": "a secret", "tags": "administrator"})
    api.put("permissions/%2F/kept", EVERYTHING)
    for queue in "followed", "led", "backlog":
        cluster.wait_until_replicated(queue)
    cluster.kill(3)  # from here on, no confirm is possible without node 2
    one.store(["backlog"], [b"last"])
    publisher = Publisher(cluster[1], queues, 0)
    publisher.start()
    until(lambda: all(len(publisher.confirmed[queue]) > 20 for queue in queues))
    publisher.doomed = True
    cluster.kill(1, 2)
    publisher.stop()
    cluster[1].wipe()
    cluster[3].wipe()

    report = OFFLINE.json("cluster", "recover", "--data-dir", cluster[2].data_dir, "--yes")
    rows = {row["name"]: row for row in report["queues"]}
    assert (rows["backlog"]["messages"], rows["elsewhere"]["messages"]) == (101, 0)
    assert rows["elsewhere"]["may_be_missing"] == "every message: it was on node 1"
    assert rows["classic"]["may_be_missing"] == "nothing"
    assert cluster[2].folder.check()[0] == 0

    broker = run_alone(cluster[2])
    broker.restart("kill", shards=3)
    for queue in queues:
        bodies, marks = zip(*broker.marked(queue), strict=True)
        numbers = [parse(body)[1] for body in bodies]
        assert numbers == sorted(set(numbers)) and set(publisher.confirmed[queue]) <= set(numbers)
        assert all(marks) and len(numbers) == rows[queue]["messages"]
    broker.expect_bodies("backlog", [*bulky(100), b"last"])
    broker.publish("amq.fanout", "", b"still bound")
    assert broker.bodies("elsewhere") == [b"still bound"]
    assert Api(broker.server.http_url, ("kept", "a secret")).get("whoami")["name"] == "kept"
    broker.disconnect()


def test_the_uncommitted_end_is_kept_the_old_nodes_stay_out_and_new_ones_join(new_cluster):
    cluster = new_cluster().start()
    broker = cluster.broker(1)
    broker.store([broker.queue(LED_HERE, name="jobs")], [b"first", b"second"])
    cluster.wait_until_replicated("jobs")
    wire, (held,) = broker.hold("jobs", 1)
    cluster[2].freeze()
    cluster[3].freeze()
    wire.ack(held)
    wire.publish("", "jobs", b"not known to be committed")
    wire.flush()
    until(lambda: cluster[1].holds(b"not known to be committed"))
    cluster.kill()
    recover(cluster[1])

    cluster[2].spawn()
    cluster[1].spawn()
    assert cluster[1].wait() > 0 and "give the other nodes empty ones" in cluster[1].output
    cluster.kill(2)

    old = cluster.outsider(3)
    old.data_dir = cluster[3].data_dir.rename(cluster.folder / "old")
    cluster[3].data_dir.mkdir()
    cluster[2].wipe()
    cluster.start().wait_until_replicated("jobs")
    cluster.kill(3)
    old.spawn().wait_for_cause("belong to different clusters")
    old.kill()
    cluster.start(3).kill(1)
    cluster.broker(2).expect_bodies("jobs", [b"first", b"second", b"not known to be committed"])


@pytest.fixture
def stopped_node(new_cluster):
    cluster = new_cluster(size=2).start()
    broker = cluster.broker(1)
    broker.store([broker.queue(LED_HERE, name="jobs"), broker.queue(LOCAL, name="own")], [b"one job", b"another job"])
    OFFLINE.fails("cluster", "recover", "--data-dir", cluster[1].data_dir, "--yes", saying=["is locked"])
    cluster.stop()
    return cluster[1]


def test_it_says_what_may_be_missing_and_changes_nothing_without_consent(stopped_node):
    before, command = stopped_node.folder.contents(), ("cluster", "recover", "--data-dir", stopped_node.data_dir)
    OFFLINE.fails(*command, saying=["jobs", "what was confirmed without this node", "add --yes"])
    with OFFLINE.at_terminal(*command) as terminal:
        terminal.answer("[y/N]", "n")
        terminal.expect("nothing was changed")
    assert stopped_node.folder.contents() == before
    with OFFLINE.at_terminal(*command) as terminal:
        terminal.answer("[y/N]", "y")
        terminal.expect("recovered")
    OFFLINE.fails(*command, "--yes", saying=["not the data folder of a cluster's node"])


@pytest.mark.parametrize("name, still_a_member", [("catalog.unfinished", True), ("rebuild", False)])
def test_an_interrupted_recovery_lets_nothing_start_and_can_be_run_again(stopped_node, name, still_a_member):
    obstacle = stopped_node.data_dir / name
    obstacle.mkdir()
    OFFLINE.fails("cluster", "recover", "--data-dir", stopped_node.data_dir, "--yes", saying=["Is a directory"])
    assert (stopped_node.data_dir / "cluster").exists() == still_a_member
    stopped_node.check_refusal_to_start("was interrupted")
    status, output = stopped_node.folder.check("--repair")
    assert status == 1 and "was interrupted" in output
    obstacle.rmdir()
    recover(stopped_node)
    broker = run_alone(stopped_node)
    broker.expect_bodies("jobs", [b"one job", b"another job"])
    broker.disconnect()


def test_a_damaged_survivor_keeps_what_is_intact(stopped_node):
    stopped_node.shards = 1
    for path in stopped_node.folder.files("journal/*"):
        if b"another job" in (content := path.read_bytes()):
            flip_byte(path, content.index(b"another job"))
    said = recover(stopped_node).stderr
    assert "is damaged" in said and "what the damaged files had" in said and "nothing" not in said
    assert stopped_node.folder.check()[0] == 0
    broker = run_alone(stopped_node)
    kept = broker.bodies("jobs") + broker.bodies("own")
    assert b"one job" in kept and len(kept) < 4
    broker.disconnect()


def test_a_damaged_catalog_costs_only_the_definitions_from_the_damage_on(stopped_node):
    flip_byte(*stopped_node.folder.find("cluster/*", b"\x03own"))
    report = OFFLINE.json("cluster", "recover", "--data-dir", stopped_node.data_dir, "--yes")
    names = [row["name"] for row in report["queues"]]
    assert len(names) == 2 and names[0] == "jobs" and names[1].startswith("recovered-")
    assert any("catalog in cluster/ is damaged" in warning for warning in report["warnings"])
    assert stopped_node.folder.check()[0] == 0 and stopped_node.folder.files("damaged/*-cluster/*")
    broker = run_alone(stopped_node)
    for name in names:
        broker.expect_bodies(name, [b"one job", b"another job"])
    broker.disconnect()


def test_a_lost_catalog_costs_no_message(stopped_node):
    shutil.rmtree(stopped_node.data_dir / "cluster")
    rows = OFFLINE.json("cluster", "recover", "--data-dir", stopped_node.data_dir, "--yes")["queues"]
    broker = run_alone(stopped_node)
    assert [broker.bodies(row["name"]) for row in rows] == [[b"one job", b"another job"]] * 2
    broker.disconnect()


def test_a_survivor_with_no_free_byte_is_recovered_in_its_reserve(stopped_node, tmp_path_factory):
    with contextlib.closing(Volume(tmp_path_factory.mktemp("volume"), 64 * MIB)) as volume:
        stopped_node.data_dir = shutil.copytree(stopped_node.data_dir, volume.data_dir)
        for spare in stopped_node.folder.files("reserve/*"):
            spare.write_bytes(bytes(MIB // 2))  # a copy has no blocks
        volume.fill()
        recover(stopped_node)
        broker = run_alone(stopped_node)
        broker.expect_bodies("jobs", [b"one job", b"another job"])
        broker.end()


def test_it_reports_and_keeps_a_replica_that_was_on_its_way_out(new_cluster):
    cluster = new_cluster().start()
    broker, api = cluster.broker(1), Api(cluster[1].http_url)
    broker.store([broker.queue(LED_HERE, name="jobs")], [b"one job"])
    cluster.wait_until_replicated("jobs")
    until(lambda: cluster[2].holds(b"one job"), SETTLE_S)
    journals = {path: path.read_bytes() for path in cluster[2].folder.files("journal/*")}
    # The discard cannot finish while this looks like a journal of an earlier run.
    (obstacle := cluster[2].data_dir / "journal" / "0000000000000001-0-0-0.journal").mkdir()
    (name,) = (name for name in api.get("queues/%2F/jobs")["members"] if name.startswith("shardmq-2@"))
    assert api.status("DELETE", "queues/quorum/%2F/jobs/replicas/delete", {"node": name}) == 202
    until(lambda: not cluster[2].holds(b"one job"), SETTLE_S)
    cluster.kill()
    obstacle.rmdir()
    for path, content in journals.items():
        if not path.exists():
            path.write_bytes(content)  # as if a power cut had undone the removal
    (row,) = OFFLINE.json("cluster", "recover", "--data-dir", cluster[2].data_dir, "--yes")["queues"]
    assert (row["messages"], row["may_be_missing"]) == (1, "any message: it had moved to nodes 1, 3")
    broker = run_alone(cluster[2])
    assert broker.bodies("jobs") == [b"one job"]
    broker.disconnect()


@pytest.mark.parametrize("id, latest", [(2, [b"in the journal"]), (3, [])])
def test_a_folder_of_the_first_release_is_recovered(new_cluster, id, latest):
    cluster = new_cluster()
    unpack("4-cluster", cluster.folder)
    recover(cluster[id])
    broker = run_alone(cluster[id])
    bodies = broker.bodies("quorum")
    # The first message was taken after node 3 had stopped.
    assert bodies == [*bulky(20)[1 if latest else 0 :], *latest]
    assert broker.ready("classic") == (20 if id == 2 else 0)
    broker.disconnect()
