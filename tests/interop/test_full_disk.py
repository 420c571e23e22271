"""Freeing space works on a volume with no free byte, and the broker's own writes leave --disk-free-min alone."""

import contextlib
import shutil

import pytest
from pika import spec

from cluster import SETTLE_S
from features import LONG_MS, publish_all, reject
from management import Api
from preloading import WallClock
from storage import LITTLE_MEMORY, PERSISTENT, TIDYING_S, StoringBroker, bulky
from volume import MIB, Volume
from waiting import until

pytestmark = pytest.mark.time_limit(90)

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def new_volume(tmp_path_factory):
    with contextlib.ExitStack() as volumes:
        yield lambda size: volumes.enter_context(contextlib.closing(Volume(tmp_path_factory.mktemp("volume"), size)))


@pytest.fixture
def on_volume(new_volume, new_server):
    """Starts a broker on a new volume, and gives both."""
    with contextlib.ExitStack() as brokers:

        def make(size, free_min, *flags, shards=2):
            volume, server = (
                new_volume(size),
                new_server(shards=shards, flags=("--disk-free-min", str(free_min), *flags)),
            )
            server.data_dir = volume.data_dir
            broker = StoringBroker(server.start())
            brokers.callback(broker.disconnect)
            return broker, volume

        yield make


def api_of(broker):
    return Api(broker.server.http_url)


def has_alarm(broker):
    return api_of(broker).status("GET", "health/checks/alarms") != 200


def state_of(broker, queue):
    return api_of(broker).get(f"queues/%2F/{queue}")


def take(broker, queue, count, prefetch=50):
    """Acknowledges this many messages, and gives their bodies."""
    wire, bodies = broker.wire(), []
    wire.qos(prefetch)
    wire.consume(queue)
    while len(bodies) < count:
        event = wire.poll(SETTLE_S)
        assert event, f"{len(bodies)} of {count} came"
        bodies.append(event.body)
        wire.ack(event)
    wire.close()
    return bodies


def reject_all(broker, queue, count):
    wire = broker.wire()
    wire.consume(queue)
    wire.send(spec.Basic.Nack(wire.deliveries(count)[-1].method.delivery_tag, multiple=True, requeue=False))
    wire.close()


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_acks_purges_and_deletions_are_stored_while_another_program_takes_every_free_byte(on_volume, ending):
    broker, volume = on_volume(32 * MIB, 4 * MIB)
    acked, purged, deleted, kept = (broker.queue() for _ in range(4))
    broker.store([acked, purged, deleted, kept], bodies := bulky(200, 1024))
    api_of(broker).put("vhosts/doomed")
    with volume.kept_full():
        for start in range(0, 150, 50):
            assert take(broker, acked, 50) == bodies[start : start + 50]
            broker.ch.queue_purge(purged)  # its reply shows that the shard's journal is synced
            broker.restart()
        assert broker.ch.queue_purge(acked).method.message_count == 50
        broker.ch.queue_delete(deleted)
        api_of(broker).delete("vhosts/doomed")
        broker.restart(ending)
        assert [broker.ready(acked), broker.ready(purged), broker.exists(deleted)] == [0, 0, False]
        assert api_of(broker).status("GET", "vhosts/doomed") == 404
        assert has_alarm(broker)
    volume.unfill()
    until(lambda: not has_alarm(broker), TIDYING_S)
    broker.store([kept], [b"later"])
    broker.end()
    assert broker.folder.check()[0] == 0
    broker.start()
    broker.expect_bodies(kept, [*bodies, b"later"])


@pytest.mark.parametrize("crashes", [False, True])
def test_messages_that_come_due_on_a_full_disk_arrive_once_and_in_order(on_volume, crashes, tmp_path):
    broker, volume = on_volume(32 * MIB, 4 * MIB, *LITTLE_MEMORY)
    clock, bodies = WallClock(tmp_path, 0), bulky(60)
    broker.server.env = clock.env
    broker.restart()
    queue, later = broker.queue(), {"headers": {"x-deliver-after": LONG_MS}, "delivery_mode": PERSISTENT}
    publish_all(broker, (("", queue, body, later) for body in bodies))
    with volume.kept_full():
        clock.set(2 * LONG_MS // 1000)
        until(lambda: broker.ready(queue))
        wire, (first,) = broker.hold(queue, 1)
        assert first.body == bodies[0]
        if crashes:
            broker.end("kill")
        else:
            wire.close()
    volume.unfill()
    if crashes:
        broker.start()
    until(lambda: broker.ready(queue) >= len(bodies), TIDYING_S)
    broker.expect_bodies(queue, bodies)


@pytest.mark.parametrize("purged", ["contents", "parked"])
def test_purge_of_a_message_that_came_due_and_was_parked_on_a_full_disk_survives_a_crash(on_volume, purged, tmp_path):
    broker, volume = on_volume(32 * MIB, 4 * MIB, *LITTLE_MEMORY)
    clock = WallClock(tmp_path, 0)
    broker.server.env = clock.env
    broker.restart()
    queue = broker.queue(QUORUM)
    broker.publish("", queue, bulky(1)[0], headers={"x-deliver-after": LONG_MS}, delivery_mode=PERSISTENT)
    with volume.kept_full():
        clock.set(2 * LONG_MS // 1000)
        until(lambda: broker.ready(queue))
        for _ in range(21):
            reject(broker, queue, requeue=True)
        until(lambda: state_of(broker, queue)["messages_parked"] == 1)
        api_of(broker).delete(f"queues/%2F/{queue}/{purged}")
        broker.end("kill")
    volume.unfill()
    broker.start()
    assert state_of(broker, queue)["messages"] == 0


def test_chosen_messages_are_deleted_while_another_waits_for_space(on_volume, tmp_path):
    broker, volume = on_volume(32 * MIB, 4 * MIB)
    clock = WallClock(tmp_path, 0)
    broker.server.env = clock.env
    broker.restart()
    queue, api, (due,) = broker.queue(), api_of(broker), bulky(1, MIB)
    broker.store([queue], [b"first", b"bad", b"worse", b"last"])
    broker.publish("", queue, due, headers={"x-deliver-after": LONG_MS}, delivery_mode=PERSISTENT)
    path = f"queues/%2F/{queue}/messages"
    ids = [row["id"] for row in api.get(path, offset=1, count=2)]
    with volume.kept_full():
        clock.set(2 * LONG_MS // 1000)
        until(lambda: broker.ready(queue) == 5)
        assert api.post(f"{path}/delete", {"ids": ids}) == {"deleted": 2, "skipped": []}
        broker.end("kill")
    volume.unfill()
    broker.start()
    until(lambda: broker.ready(queue) >= 3, TIDYING_S)
    broker.expect_bodies(queue, [b"first", b"last", due])


def test_a_delayed_exchange_counts_and_keeps_what_is_due_on_a_full_disk(on_volume):
    broker, volume = on_volume(32 * MIB, 4 * MIB)
    broker.exchange("x-delayed-message", name="x", durable=True, arguments={"x-delayed-type": "fanout"})
    queue, api, path = broker.queue(bind="x"), api_of(broker), "exchanges/%2F/x"
    for body in b"first", b"second":
        broker.publish("x", "", body, headers={"x-delay": LONG_MS}, delivery_mode=PERSISTENT)
    with volume.kept_full():
        until(lambda: has_alarm(broker), TIDYING_S)
        for row in api.get(f"{path}/delayed"):
            api.post(f"{path}/delayed/{row['handle']}/deliver", None)
        assert api.get(path)["messages_delayed"] + broker.ready(queue) >= 2
    volume.unfill()
    assert take(broker, queue, 2) == [b"first", b"second"]
    until(lambda: api.get(path)["messages_delayed"] == 0)


def test_reserve_outlasts_more_syncs_than_it_has_blocks(on_volume):
    broker, volume = on_volume(8 * MIB, MIB, shards=1)
    backlog, queue = broker.queue(), broker.queue()
    broker.store([backlog], bulky(64))  # too much for a checkpoint, which would otherwise replace the journal
    with volume.kept_full():
        for _ in range(600):
            broker.ch.queue_purge(queue)
        assert broker.ch.queue_purge(backlog).method.message_count == 64
    broker.restart("kill")
    assert broker.ready(backlog) == 0


@pytest.mark.parametrize("size", [32 << 10, 6 * MIB], ids=["small", "larger than the reserve"])
def test_purge_overtakes_the_publishes_that_have_filled_the_disk(on_volume, size):
    broker, volume = on_volume(32 * MIB, 0, shards=1)
    backlog, queue = broker.queue(), broker.queue()
    broker.store([backlog], bulky(400))
    volume.fill(leaving=MIB)
    wire, bodies = broker.confirming_wire(), bulky(max(1, 3 * MIB // 2 // size), size)
    for body in bodies:
        wire.publish("", queue, body, delivery_mode=PERSISTENT)
    wire.flush()
    until(lambda: has_alarm(broker), TIDYING_S)
    assert broker.ch.queue_purge(backlog).method.message_count == 400
    confirmed = 0
    while confirmed < len(bodies):
        event = wire.poll(TIDYING_S)
        confirmed = event.method.delivery_tag if event.is_a(spec.Basic.Ack) else confirmed
    broker.restart("kill")
    assert broker.ready(backlog) == 0
    broker.expect_bodies(queue, bodies)


def test_half_settled_segments_are_rewritten_on_a_full_disk(on_volume):
    broker, volume = on_volume(64 * MIB, 8 * MIB, *LITTLE_MEMORY, shards=1)
    broker.store([queue := broker.queue()], bodies := bulky(800))
    wire = broker.wire()
    wire.consume(queue)
    events = wire.deliveries(len(bodies))
    volume.fill()
    until(lambda: has_alarm(broker), TIDYING_S)
    for event in (event for index, event in enumerate(events) if index % 4):
        wire.ack(event)
    wire.close()
    until(lambda: not has_alarm(broker), TIDYING_S)
    broker.restart("kill")
    broker.expect_bodies(queue, bodies[::4])


def test_checkpoint_that_would_take_more_than_it_frees_waits(on_volume):
    broker, volume = on_volume(64 * MIB, 24 * MIB, shards=1)
    exchange = broker.exchange("fanout", durable=True)
    queues, wire = [broker.queue(bind=exchange) for _ in range(8)], broker.confirming_wire()
    for body in (bodies := bulky(64)):
        wire.publish(exchange, "", body, delivery_mode=PERSISTENT)
    list(wire.confirms(len(bodies)))
    broker.end()
    volume.fill(leaving=20 * MIB)
    broker.start()  # which otherwise copies the one record of each message to a segment of each queue
    for queue in queues[1:]:
        assert volume.free() > 19 * MIB
        broker.ch.queue_purge(queue)
    until(lambda: broker.folder.files("segments/*.segment"), TIDYING_S)
    broker.expect_bodies(queues[0], bodies)


def test_checkpoint_may_take_more_than_its_shards_share_of_the_free_space(on_volume):
    broker, volume = on_volume(64 * MIB, 16 * MIB, shards=8)
    broker.store([queue := broker.queue()], bodies := bulky(500))
    volume.fill(leaving=12 * MIB)
    until(lambda: has_alarm(broker), TIDYING_S)
    assert take(broker, queue, 400) == bodies[:400]  # the 3 MiB that are left are twice a shard's share
    until(lambda: not has_alarm(broker), TIDYING_S)
    broker.restart("kill")
    broker.expect_bodies(queue, bodies[400:])


def test_copy_of_a_folder_gets_its_own_reserve(on_volume, new_volume):
    broker, volume = on_volume(32 * MIB, MIB)
    broker.store([queue := broker.queue()], [b"m"])
    broker.end()
    other = new_volume(32 * MIB)
    shutil.copytree(volume.data_dir, other.data_dir)
    assert other.used_by_broker() < MIB
    broker.server.data_dir = other.data_dir
    broker.start()
    with other.kept_full():
        assert broker.ch.queue_purge(queue).method.message_count == 1
        broker.ch.queue_delete(queue)


@pytest.mark.parametrize("free_blocks", range(4))
def test_stop_is_clean_when_the_journal_takes_the_last_block(on_volume, free_blocks):
    broker, volume = on_volume(32 * MIB, MIB, shards=1)
    broker.store([queue := broker.queue()], [b"m"])
    broker.restart()
    volume.fill(leaving=free_blocks * 4096)
    broker.restart()
    assert broker.bodies(queue) == [b"m"]


def test_declarations_leave_the_catalog_room_for_deletions(on_volume):
    broker, volume = on_volume(16 * MIB, MIB)
    declared, wire = [], broker.wire()
    with volume.kept_full():
        while True:
            wire.send(spec.Queue.Declare(queue=(name := broker.name()), durable=True, arguments={"a": "a" * 20_000}))
            if (answer := wire.next()).is_a(spec.Connection.Close):
                break
            declared.append(name)
        assert answer.method.reply_code == 541 and "No space left" in answer.method.reply_text
        for name in declared:
            broker.ch.queue_delete(name)
        broker.restart()
    assert declared and api_of(broker).get("queues") == []


class DeadLettering:
    """A queue whose 400 rejected messages would take 64 MiB in its five targets."""

    def __init__(self, on_volume, arguments=None):
        self.broker, self.volume = broker, volume = on_volume(96 * MIB, 48 * MIB)
        exchange, self.bodies = broker.exchange("fanout", durable=True), bulky(400)
        self.targets = [broker.queue(QUORUM, bind=exchange) for _ in range(5)]
        self.source = broker.queue({"x-dead-letter-exchange": exchange, **(arguments or {})})
        broker.store([self.source], self.bodies)
        volume.fill(leaving=40 * MIB)
        until(lambda: has_alarm(broker), TIDYING_S)
        reject_all(broker, self.source, len(self.bodies))
        until(lambda: broker.ready(self.targets[0]))

    def waiting(self):
        return state_of(self.broker, self.source)["messages_dlx"]


def test_dead_letters_wait_for_space_and_none_is_lost(on_volume):
    case = DeadLettering(on_volume, {"x-expires": 1500})
    broker, volume = case.broker, case.volume
    # Several checks of the free space come and go before an unused queue expires.
    unused = broker.queue({"x-expires": 2500})
    until(lambda: api_of(broker).status("GET", f"queues/%2F/{unused}") == 404, TIDYING_S)
    assert volume.free() > 35 * MIB and case.waiting() > 200
    assert "dead letters wait" in state_of(broker, case.source)["warnings"][0]
    api_of(broker).refused(503, "POST", f"queues/%2F/{case.targets[0]}/move", {"to": case.source}, "low on disk")
    volume.unfill()
    wire, got = broker.wire(), {queue: [] for queue in case.targets}
    for queue in case.targets:
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=queue, nowait=True))
    for _ in range(len(case.bodies) * len(case.targets)):
        got[(event := wire.poll(TIDYING_S)).method.consumer_tag].append(event.body)
        wire.ack(event)
    assert all(bodies == case.bodies for bodies in got.values())


def test_purge_and_deletion_drop_the_dead_letters_that_wait_and_count_them(on_volume):
    case = DeadLettering(on_volume)
    broker = case.broker
    with broker.channel_error(406) as channel:
        channel.queue_delete(case.source, if_empty=True)
    broker.ch.queue_purge(case.source)
    until(lambda: case.waiting() == 0)
    arrived = broker.ready(case.targets[0])
    assert state_of(broker, case.source)["messages_dropped_by_reason"] == {"purged": 400 - arrived}

    case = DeadLettering(on_volume)
    broker = case.broker
    broker.ch.queue_delete(case.source)
    dropped = broker.server.wait_for_log(message="dropping messages", reason="queue_deleted")["count"]
    until(lambda: dropped == 400 - broker.ready(case.targets[0]))
    until(lambda: case.volume.free() > 44 * MIB, TIDYING_S)


def test_expired_backlog_drains_through_a_consumed_target_during_the_alarm(on_volume):
    broker, volume = on_volume(96 * MIB, 48 * MIB, shards=1)
    target = broker.queue()
    source = broker.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target})
    broker.store([source], bodies := bulky(160))
    volume.fill(leaving=20 * MIB)
    until(lambda: has_alarm(broker), TIDYING_S)
    reject_all(broker, source, len(bodies))
    assert take(broker, target, len(bodies)) == bodies
    assert has_alarm(broker)


def test_cluster_whose_disks_are_all_full_can_be_freed(new_volume, new_cluster):
    cluster = new_cluster(flags=("--disk-free-min", "8MiB"))
    volumes = [new_volume(64 * MIB) for _ in cluster]
    for node, volume in zip(cluster, volumes):
        node.data_dir = volume.data_dir
    broker = cluster.start().broker(1)
    acked, purged, deleted = (broker.queue(QUORUM) for _ in range(3))
    broker.store([acked, purged, deleted], bodies := bulky(150))
    with contextlib.ExitStack() as fillers:
        for volume in volumes:
            fillers.enter_context(volume.kept_full())
        cluster.kill()
        broker = cluster.start().broker(2)
        assert take(broker, acked, len(bodies), prefetch=1) == bodies
        assert broker.ch.queue_purge(purged).method.message_count == len(bodies)
    broker.ch.queue_delete(deleted)
    cluster.restart()
    broker = cluster.broker(3)
    assert [broker.ready(acked), broker.ready(purged)] == [0, 0]
    until(lambda: all(volume.used_by_broker() < 12 * MIB for volume in volumes), SETTLE_S)


def test_next_leader_sends_the_dead_letters_that_wait_for_space(new_volume, new_cluster):
    cluster = new_cluster(flags=("--disk-free-min", "16MiB"))
    cluster[3].data_dir = (volume := new_volume(64 * MIB)).data_dir
    target, broker = cluster.start().broker(3).queue(), cluster.broker(1)
    source = broker.queue({**QUORUM, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": target})
    cluster.wait_until_replicated(source)
    broker.store([source], bodies := bulky(8, 64))
    volume.fill(leaving=12 * MIB)
    until(lambda: has_alarm(broker) and state_of(broker, source)["leader"].startswith("shardmq-1@"), SETTLE_S)
    wire, events = broker.hold(source, len(bodies))
    for event in events[1::2]:
        wire.send(spec.Basic.Reject(event.method.delivery_tag, requeue=False))
    wire.close()
    broker.store([source], [b"last"])  # its confirm shows that the rejections are committed
    cluster.kill(1)
    volume.unfill()
    broker = cluster.broker(2)
    assert take(broker, target, 4) == bodies[1::2]
    broker.expect_bodies(source, [*bodies[::2], b"last"])
