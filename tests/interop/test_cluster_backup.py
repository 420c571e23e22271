"""A backup of a whole running cluster, through any node."""

import os

from backups import BALLAST, FAILED, MESSAGES, NO_ROOM, Download, RetryLoop, back_up, publishing_to, restore, take_all
from cluster import LOCAL, SETTLE_S
from features import QUORUM, dead_letter_to, reject
from ledger import Publisher, parse
from manage import Commands
from management import Api
from storage import StoringBroker
from test_formats import unpack
from waiting import until

LED_HERE = {**QUORUM, **LOCAL}


def test_a_backup_under_confirmed_load_loses_nothing_and_grows_into_a_cluster(cluster, new_cluster, tmp_path):
    brokers = cluster.brokers()
    queues = [broker.queue(kind) for broker in brokers for kind in (LED_HERE, LOCAL)]
    brokers[1].store([brokers[1].queue(LED_HERE, name="held")], [b"delivered", b"waiting"])
    brokers[0].hold("held", 1)
    publishers = [Publisher(node, queues, serial) for serial, node in enumerate(cluster)]
    with RetryLoop(brokers, [LED_HERE, LOCAL, LED_HERE], 60) as loop:
        for publisher in publishers:
            publisher.start()
        loop.await_round()
        until(lambda: all(min(publisher.counts()) > 5 for publisher in publishers), SETTLE_S)
        confirmed = {
            queue: {(it.serial, n) for it in publishers for n in list(it.confirmed[queue])} for queue in queues
        }
        back_up(cluster[3], tmp_path / "backup")
        loop.await_round()
    for publisher in publishers:
        publisher.stop()
        assert not publisher.failure and not publisher.nacked
    cluster.stop()

    grown = new_cluster()
    restore(tmp_path / "backup", grown[1])
    broker = grown.start().broker(2)
    assert loop.restored_bodies(broker) == loop.bodies
    for number, queue in enumerate(queues[1::2] + queues[::2]):
        if number == len(brokers):
            # The quorum queues must now do without the restored folder.
            for name in *queues[::2], "held":
                grown.wait_until_replicated(name)
            grown.kill(1)
        stored = [parse(delivery.body) for delivery in take_all(broker, queue)]
        assert confirmed[queue] <= set(stored)
        for publisher in publishers:
            numbers = [n for serial, n in stored if serial == publisher.serial]
            assert numbers == sorted(set(numbers))
    assert broker.marked("held") == [(b"delivered", True), (b"waiting", False)]


def test_a_backup_follows_a_change_of_leader_and_a_conversion(cluster, new_server, tmp_path):
    one, two = cluster.broker(1), cluster.broker(2)
    one.store([one.queue(LOCAL, name="dead")], [b"was here"])
    two.store([two.queue({**LED_HERE, **dead_letter_to("dead")}, name="q")], BALLAST)
    two.publish("", "q", b"rejected", priority=9)
    cluster.wait_until_replicated("q")
    download = Download(cluster[1])
    while b"was here" not in download.content:
        download.read_until(MESSAGES)
    Commands(cluster[3].http_url).run("queues", "convert", "dead", "--to", "quorum", "--yes")
    cluster.wait_until_replicated("dead")
    cluster.kill(2)
    assert reject(one, "q")[2] == b"rejected"
    until(lambda: one.ready("dead") == 2, SETTLE_S)

    copy = StoringBroker(restore(download.save(tmp_path / "backup"), new_server()).start())
    copy.expect_bodies("q", BALLAST)
    assert copy.bodies("dead") == [b"was here", b"rejected"]
    copy.disconnect()


def test_full_queues_that_keep_refusing_dead_letters_neither_stop_a_backup_nor_hide_any(cluster, new_server, tmp_path):
    brokers, files = cluster.brokers(), [tmp_path / str(n) for n in range(2)]
    brokers[0].queue({**NO_ROOM, **dead_letter_to("second")}, name="first")
    brokers[1].queue({**NO_ROOM, **dead_letter_to("sink")}, name="second")
    brokers[2].queue({**LOCAL, "x-max-length": 1}, name="sink")
    loop = RetryLoop(brokers, [LOCAL] * 3, 80, full=[f"full{n}" for n in range(8)])
    with loop, publishing_to(brokers[0], "first"):
        for file in files:
            loop.await_round()
            back_up(cluster[1], file)
    cluster.stop()
    for file in files:
        copy = StoringBroker(restore(file, new_server()).start())
        assert loop.restored_bodies(copy) == loop.bodies
        copy.end()


def test_a_queue_that_is_or_was_out_of_reach_fails_the_backup(cluster, tmp_path):
    one, two = cluster.broker(1), cluster.broker(2)
    two.store([two.queue(LOCAL, name="far")], [b"only on node 2"])
    one.store([one.queue(LOCAL, name="ballast")], BALLAST)
    download = Download(cluster[1])
    while b"only on node 2" not in download.content:
        download.read_until(MESSAGES)
    one.store(["ballast"], BALLAST)
    cluster.kill(2)
    cluster.start(2)
    reason = download.read_until(FAILED)
    assert b"'far'" in reason and b"out of reach" in reason
    download.close()

    cluster.kill(2)
    Commands(cluster[3].http_url).fails("backup", tmp_path / "backup", saying=["out of reach", "'far'"])
    assert os.listdir(tmp_path) == []


def test_a_backup_waits_for_the_upgrade_of_every_node(new_cluster):
    cluster = new_cluster(shards=[1, 2, 3])
    unpack("4-cluster", cluster.folder)
    Api(cluster.start(1, 2)[1].http_url).refused(400, "GET", "backup", None, "needs feature level 2", "node 3")
