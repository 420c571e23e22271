"""A channel that deletes a queue from which it consumes."""

import amqp
import pytest
from pika import spec

from waiting import WAIT_S

pytestmark = pytest.mark.one_shard_too


def test_the_answer_comes_before_the_cancel_notices_of_a_quorum_queue(broker):
    wire = broker.wire()
    for queue in broker.queues(arguments={"x-queue-type": "quorum"}):
        wire.consume(queue, "first")
        wire.consume(queue, "second")
        wire.call(spec.Queue.Delete(queue=queue), spec.Queue.DeleteOk)
        assert {wire.expect(spec.Basic.Cancel).method.consumer_tag for _ in range(2)} == {"first", "second"}
    wire.barrier()


def test_the_notice_comes_without_an_answer_too(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue)
    wire.call(spec.Queue.Delete(queue=queue, nowait=True), spec.Basic.Cancel)
    wire.barrier()


def test_py_amqp_gets_its_answer_and_then_the_notice_of_a_classic_queue(broker):
    params, login = broker.params, broker.params.credentials
    address = f"{params.host}:{params.port}"
    with amqp.Connection(address, login.username, login.password, virtual_host=params.virtual_host) as connection:
        channel = connection.channel()
        for queue in broker.queues():
            tag = channel.basic_consume(queue, callback=print)
            assert channel.queue_delete(queue) == 0
            with pytest.raises(amqp.exceptions.ConsumerCancelled, match=tag):
                connection.drain_events(WAIT_S)
