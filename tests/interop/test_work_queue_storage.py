"""Due times, retries, groups and de-duplication keys go wherever a queue's stored messages go."""

import random

import pytest
from pika import spec

from backups import back_up, restore
from cluster import LOCAL
from features import LONG_MS, QUORUM, each_queue_type, publish_all, take
from management import Api
from preloading import WallClock, preload
from storage import LITTLE_MEMORY, PERSISTENT, TRANSIENT, StoringBroker, bulky, flip_byte
from test_cluster_recovery import recover, run_alone
from test_conversion import TO_QUORUM, convert
from test_due_times import at, now_ms
from test_groups import BY_USER, hold_all
from test_retries import retrying
from waiting import until

JOBS = "jobs"
LATER_S = 2 * LONG_MS // 1000  # by then every due time and retry has come, and no key has expired
DEDUP = {"x-dedup-window": 10 * LONG_MS}
EVERY_FEATURE = BY_USER | DEDUP | retrying(LONG_MS) | LOCAL
DELAYED = bulky(40)  # with little memory, these are sorted and paged out


@pytest.fixture(scope="module")
def shared_clock(tmp_path_factory):
    return WallClock(tmp_path_factory.mktemp("clock"), 0)


@pytest.fixture
def clock(shared_clock):
    shared_clock.set(0)
    return shared_clock


@pytest.fixture
def start(new_server, clock):
    """Starts a broker that has little memory and follows the `clock`. With a backup, it is restored from that."""
    brokers = []

    def make(backup=None, env=None):
        server = new_server(shards=2, flags=LITTLE_MEMORY, env=env or clock.env)
        brokers.append(StoringBroker((restore(backup, server) if backup else server).start()))
        return brokers[-1]

    yield make
    for broker in brokers:
        broker.disconnect()


@pytest.fixture
def nodes(new_cluster, clock):
    return new_cluster(flags=LITTLE_MEMORY, env=clock.env).start()


def publish(broker, bodies, **properties):
    """Each body starts with its key. A letter there is its group."""
    messages = []
    for body in bodies:
        headers = {"user": chr(body[0])} if body[:1].isalpha() else {}
        usual = {"message_id": body[:8].decode(), "headers": headers, "delivery_mode": PERSISTENT}
        messages.append(("", JOBS, body, usual | properties))
    publish_all(broker, messages)


def prepare(broker, kind, delivery_mode=PERSISTENT):
    """Leaves a1 waiting for its retry and a2 behind it, b1 consumed, b2 ready, and the `DELAYED` bodies delayed.
    Gives those in the order in which they are due."""
    broker.queue(kind | EVERY_FEATURE, name=JOBS)
    publish(broker, [b"a1", b"a2", b"b1", b"b2"], delivery_mode=delivery_mode)
    held = hold_all(broker, JOBS)
    broker.ch.basic_reject(held["a1"], requeue=True)
    broker.ch.basic_ack(held["b1"])
    assert broker.ready(JOBS) == 2
    first, draw = now_ms() + LONG_MS, random.Random(5)
    times = {body: first - 1000 * draw.randrange(12) for body in DELAYED}
    properties = {body: at(times[body]) | {"delivery_mode": delivery_mode} for body in DELAYED}
    publish_all(broker, (("", JOBS, body, properties[body] | {"message_id": body[:8].decode()}) for body in DELAYED))
    return sorted(DELAYED, key=times.get)


def check(broker, clock, delayed):
    """The queue must be as `prepare` has left it."""
    publish(broker, [b"a1", b"b1", b"b2", DELAYED[-1], b"c1"])
    held = hold_all(broker, JOBS)
    assert (list(held), broker.ready(JOBS)) == (["b2", "c1"], 1)
    clock.set(LATER_S)
    wire = broker.wire()
    wire.consume(JOBS, no_ack=True)
    got = wire.deliveries(len(delayed) + 2)
    retried, behind = (delivery for delivery in got if delivery.body.startswith(b"a"))
    assert (retried.body, retried.properties.headers["x-delivery-count"], behind.body) == (b"a1", 1, b"a2")
    assert [it.body[:8] for it in got if it.body.startswith(b"<")] == [body[:8] for body in delayed]
    wire.expect_silence()


def replace_journals(broker):
    """Stops the broker once a checkpoint has left one copy of each message."""
    broker.end()
    journals = set(broker.folder.files("journal/*"))
    broker.start()
    until(lambda: not journals & set(broker.folder.files("journal/*")))
    broker.end()


def test_check_finds_no_damage_after_a_crash_and_a_checkpoint_keeps_everything(start, clock):
    broker = start()
    delayed = prepare(broker, {})
    broker.end("kill")
    status, output = broker.folder.check()
    assert status == 0 and "no damage" in output
    broker.start(shards=3)
    replace_journals(broker)
    broker.start()
    check(broker, clock, delayed)


def test_repair_loses_only_the_damaged_delayed_message(start, clock):
    broker = start()
    delayed = prepare(broker, {})
    replace_journals(broker)
    lost = delayed.pop(len(delayed) // 2)
    for path in broker.folder.files("*/*"):
        if (offset := path.read_bytes().find(lost)) >= 0:
            flip_byte(path, offset + 1000)
    status, report = broker.folder.check("--repair")
    assert status == 0 and report.count(f'lost: a delayed message of queue "{JOBS}"') == 1, report
    broker.start()
    check(broker, clock, delayed)


@each_queue_type
def test_restore_has_everything(start, clock, kind, tmp_path):
    broker = start()
    delayed = prepare(broker, kind)
    back_up(broker.server, tmp_path / "backup")
    check(start(tmp_path / "backup"), clock, delayed)


def test_conversion_stores_all_that_was_transient(start, clock):
    broker = start()
    delayed = prepare(broker, {}, TRANSIENT)
    convert(broker.server, JOBS)
    broker.restart("kill")
    check(broker, clock, delayed)


def test_crash_during_a_conversion_leaves_no_key_without_its_message(start, tmp_path):
    broker, bodies = start(env=preload("slow_disk", tmp_path) | {"SLOW_DISK_RATE": str(4 << 20)}), bulky(150)
    broker.queue(DEDUP | {"x-max-priority": 2}, name=JOBS)
    publish(broker, bodies, delivery_mode=TRANSIENT, priority=2)
    Api(broker.server.http_url).post(f"queues/%2F/{JOBS}/convert", TO_QUORUM)
    until(lambda: broker.folder.files("segments/*"))
    publish(broker, bodies[-1:], priority=2)
    broker.end("kill")
    broker.server.env = {}
    broker.start()
    publish(broker, bodies[:-1])
    assert {body[:8] for body in broker.bodies(JOBS)} == {body[:8] for body in bodies}


@pytest.mark.parametrize("delivery_mode", [TRANSIENT, PERSISTENT], ids=["restart", "restore"])
def test_equal_times_keep_their_order_when_other_messages_have_left_no_trace(start, clock, delivery_mode, tmp_path):
    broker, same_time = start(), at(now_ms() + LONG_MS)
    broker.publish("", broker.queue(name=JOBS), b"first", **same_time)
    publish(broker, [b"-"] * 20, headers={"x-deliver-after": 1}, delivery_mode=delivery_mode)
    take(broker, JOBS, 20)
    broker.publish("", JOBS, b"second", **same_time)
    if delivery_mode == TRANSIENT:
        broker.restart()
    else:
        back_up(broker.server, tmp_path / "backup")
        broker = start(tmp_path / "backup")
    broker.publish("", JOBS, b"third", **same_time)
    clock.set(LATER_S)
    assert take(broker, JOBS, 3) == [b"first", b"second", b"third"]


def test_key_that_is_taken_after_the_clock_is_set_forward_survives_a_restart(start, clock):
    broker = start()
    broker.queue({"x-dedup-window": LONG_MS}, name=JOBS)
    publish(broker, [b"before"])
    clock.set(2 * LATER_S)
    broker.ready(JOBS)  # the shard reads the wall clock at the end of this turn
    publish(broker, [b"after"])
    broker.restart()
    publish(broker, [b"after"])
    assert broker.bodies(JOBS) == [b"before", b"after"]


def test_idle_shard_that_stores_nothing_follows_the_clock(start, clock):
    broker = start()
    broker.publish("", broker.queue(name=JOBS), b"transient", headers={"x-deliver-after": LONG_MS})
    wire = broker.wire()
    wire.consume(JOBS)
    wire.expect_silence(1.2)  # until the shard's housekeeping is over
    clock.set(LATER_S)
    assert wire.expect(spec.Basic.Deliver).body == b"transient"


def test_messages_that_were_out_together_before_a_policy_grouped_them_come_back_one_at_a_time(site):
    site.queue(name=JOBS)
    publish(site, [b"a1", b"a2", b"a3"])
    held = hold_all(site, JOBS)
    site.policy({"group-by": "header:user"}, pattern=JOBS)
    assert hold_all(site, JOBS) == {}
    site.ch.basic_nack(held["a3"], requeue=True)
    assert hold_all(site, JOBS) == {}
    site.ch.basic_nack(held["a2"], multiple=True, requeue=True)
    for body in "a1", "a2", "a3":
        held = hold_all(site, JOBS)
        assert list(held) == [body]
        site.ch.basic_ack(held[body])


def test_new_leader_has_everything(nodes, clock):
    delayed = prepare(nodes.broker(1), QUORUM)
    nodes.wait_until_replicated(JOBS)
    nodes.kill(1)
    check(nodes.broker(2), clock, delayed)


def test_snapshots_bring_everything_to_the_new_replicas_of_a_converted_queue(nodes, clock):
    delayed = prepare(nodes.broker(1), {})
    convert(nodes[1], JOBS)
    nodes.wait_until_replicated(JOBS)
    nodes.kill(1)
    check(nodes.broker(2), clock, delayed)


def test_recovered_survivor_has_everything(nodes, clock):
    delayed = prepare(nodes.broker(1), QUORUM)
    nodes.wait_until_replicated(JOBS)
    nodes.stop()
    recover(nodes[1])
    broker = run_alone(nodes[1])
    check(broker, clock, delayed)
    broker.disconnect()
