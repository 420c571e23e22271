"""`shardmq cluster recover` turns a survivor's folder into a single broker's."""

import pytest

from cluster import LOCAL
from features import QUORUM
from ledger import Publisher, parse
from manage import Commands
from management import EVERYTHING, Api
from storage import LITTLE_MEMORY, StoringBroker, bulky, flip_byte
from test_formats import unpack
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


def test_an_interrupted_recovery_lets_nothing_start_and_can_be_run_again(stopped_node):
    obstacle = stopped_node.data_dir / "catalog.unfinished"
    obstacle.mkdir()
    OFFLINE.fails("cluster", "recover", "--data-dir", stopped_node.data_dir, "--yes", saying=["catalog.redb"])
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
    assert "is damaged" in recover(stopped_node).stderr
    assert stopped_node.folder.check()[0] == 0
    broker = run_alone(stopped_node)
    kept = broker.bodies("jobs") + broker.bodies("own")
    assert b"one job" in kept and len(kept) < 4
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
