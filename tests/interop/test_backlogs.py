"""Backlogs move to files and come back in order, and their disk space returns."""

import pytest
from pika import spec

from storage import LITTLE_MEMORY, PERSISTENT, TIDYING_S, TRANSIENT, bulky

pytestmark = pytest.mark.time_limit(TIDYING_S + 10)

BACKLOG = bulky(640)  # 20 MiB, which is more than the memory limit
BACKLOG_BYTES = sum(map(len, BACKLOG))


def wait_until_mostly_in_segments(broker):
    def in_segments():
        return sum(path.stat().st_size for path in broker.folder.files("*/*.segment"))

    broker.until(lambda: in_segments() > BACKLOG_BYTES / 2, TIDYING_S)


def wait_until_space_returns(broker):
    broker.until(lambda: broker.folder.message_bytes() < BACKLOG_BYTES / 20, TIDYING_S)


@pytest.mark.parametrize("delivery_mode", [PERSISTENT, TRANSIENT], ids=["persistent", "transient"])
@pytest.mark.parametrize("durable", [True, False], ids=["durable_queue", "transient_queue"])
def test_backlog_goes_to_files_and_comes_back_in_order(new_broker, durable, delivery_mode):
    broker = new_broker(*LITTLE_MEMORY)
    queue = broker.name()
    broker.ch.queue_declare(queue, durable=durable)
    broker.store([queue], BACKLOG, delivery_mode)
    wait_until_mostly_in_segments(broker)
    broker.expect_bodies(queue, BACKLOG)
    broker.until(lambda: not broker.folder.files("*/*.segment"))


@pytest.mark.parametrize("delivery_mode", [PERSISTENT, TRANSIENT], ids=["persistent", "transient"])
def test_unacknowledged_messages_go_to_files_and_are_requeued_in_order(new_broker, delivery_mode):
    broker = new_broker(*LITTLE_MEMORY)
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue)
    for body in BACKLOG:
        wire.publish("", queue, body, delivery_mode=delivery_mode)
        wire.expect(spec.Basic.Deliver)
    wait_until_mostly_in_segments(broker)
    wire.close()
    broker.until(lambda: broker.ready(queue) == len(BACKLOG))
    broker.expect_bodies(queue, BACKLOG)


def test_backlogs_of_many_queues_survive_with_another_shard_count(new_broker, ending):
    broker = new_broker(*LITTLE_MEMORY, shards=4)
    queues, bodies = broker.queues(), BACKLOG[:40]
    broker.store(queues, bodies[:30])
    broker.restart(ending, shards=3)
    broker.store(queues, bodies[30:])
    broker.restart(ending, shards=1)
    for queue in queues:
        broker.expect_bodies(queue, bodies)


def test_files_of_a_transient_backlog_are_gone_after_a_restart(new_broker, ending):
    broker = new_broker(*LITTLE_MEMORY)
    queue = broker.name()
    broker.ch.queue_declare(queue)
    broker.store([queue], BACKLOG)
    wait_until_mostly_in_segments(broker)
    broker.restart(ending)
    assert broker.folder.files("*/*.segment") == []


def test_space_returns_after_draining_purging_and_deleting(new_broker):
    broker = new_broker(*LITTLE_MEMORY)
    drained, purged, deleted = queues = [broker.queue() for _ in range(3)]
    broker.store(queues, BACKLOG[:200])
    broker.expect_bodies(drained, BACKLOG[:200])
    broker.ch.queue_purge(purged)
    broker.ch.queue_delete(deleted)
    wait_until_space_returns(broker)


@pytest.mark.parametrize("flags", [(), LITTLE_MEMORY], ids=["journal", "segments"])
def test_space_returns_while_the_oldest_message_stays_unacknowledged(new_broker, flags):
    broker = new_broker(*flags)
    queue = broker.queue()
    broker.store([queue], BACKLOG)
    wire, (_, *others) = broker.hold(queue, len(BACKLOG))
    for event in others:
        wire.ack(event)
    wire.barrier()
    wait_until_space_returns(broker)
    broker.restart("kill")
    broker.expect_bodies(queue, BACKLOG[:1])
