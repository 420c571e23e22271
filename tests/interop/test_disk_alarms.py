"""A disk that is nearly full or that fails blocks publishers, and costs no confirmed message."""

import os
import shutil
import time

import pytest
from pika import spec

from storage import LITTLE_MEMORY, PERSISTENT, TRANSIENT, bulky
from waiting import until

pytestmark = pytest.mark.time_limit(20)

MARGIN = 512 << 20  # other programs may take or free this much meanwhile
RECOVERY_S = 10  # longest wait for the broker to find that the disk works again


def wait_for_alarm(broker):
    broker.server.wait_for_log(message="blocking publishers")


@pytest.mark.alone
def test_low_space_blocks_publishers_but_not_consumers_until_it_ends(new_broker, tmp_path):
    free = shutil.disk_usage(tmp_path).free
    if free < 8 * MARGIN:
        pytest.skip("needs 4 GiB of free disk space")
    broker = new_broker("--disk-free-min", str(free - MARGIN))
    queue, publisher, consumer = broker.queue(), broker.confirming_wire(), broker.wire()
    broker.store([queue], [b"first", b"second"])

    with open(tmp_path / "ballast", "wb") as ballast:
        os.unlink(ballast.name)  # the space returns when the file is closed, however the case ends
        os.posix_fallocate(ballast.fileno(), 0, 2 * MARGIN)
        wait_for_alarm(broker)
        consumer.qos(1)
        consumer.consume(queue)
        for body in b"first", b"second":
            assert (event := consumer.expect(spec.Basic.Deliver)).body == body
            consumer.ack(event)
            if body == b"first":
                publisher.publish("", queue, b"held", delivery_mode=PERSISTENT)
                assert publisher.expect(spec.Connection.Blocked).method.reason == "low on disk"
        consumer.expect_silence()
        publisher.expect_silence()

    assert publisher.poll(RECOVERY_S).is_a(spec.Connection.Unblocked)
    publisher.expect(spec.Basic.Ack)
    assert consumer.expect(spec.Basic.Deliver).body == b"held"


def test_disk_that_is_low_from_the_start_takes_no_publish(new_broker):
    broker = new_broker("--disk-free-min", "1000PiB")
    queue, wire = broker.queue(), broker.confirming_wire()
    wire.publish("", queue, b"m")
    wire.expect(spec.Connection.Blocked)
    wire.expect_silence()
    assert broker.ready(queue) == 0


@pytest.mark.parametrize("sync", ["always", "interval"])
def test_failed_write_is_confirmed_only_once_the_fault_ends(new_broker, sync):
    broker = new_broker("--sync", sync)
    queue, wire, (body,) = broker.queue(), broker.confirming_wire(), bulky(1)
    broker.store([queue], [b"before"])
    broker.server.limit_file_size(len(body) // 2)  # so that a part of the write succeeds
    wire.publish("", queue, body, delivery_mode=PERSISTENT)
    wire.flush()
    wait_for_alarm(broker)
    wire.expect_silence(0.7)  # long enough for a retry
    broker.server.limit_file_size()
    wire.expect(spec.Basic.Ack)
    broker.restart("kill")
    broker.expect_bodies(queue, [b"before", body])


def test_crash_during_a_fault_leaves_an_undamaged_store(new_broker):
    broker = new_broker()
    queue, wire, (body,) = broker.queue(), broker.confirming_wire(), bulky(1)
    broker.store([queue], [b"before"])
    broker.server.limit_file_size(len(body) // 2)
    wire.publish("", queue, body, delivery_mode=PERSISTENT)
    wire.flush()
    wait_for_alarm(broker)
    broker.end("kill")
    assert broker.folder.check()[0] == 0
    broker.start()
    broker.expect_bodies(queue, [b"before"])


def test_transient_message_is_confirmed_while_a_persistent_one_waits_for_the_disk(new_broker):
    broker = new_broker()
    queue, wire = broker.queue(), broker.confirming_wire()
    broker.server.limit_file_size(0)
    wire.publish("", queue, b"persistent", delivery_mode=PERSISTENT)
    wire.publish("", queue, b"transient", delivery_mode=TRANSIENT)
    confirm = wire.expect(spec.Basic.Ack).method
    assert (confirm.delivery_tag, confirm.multiple) == (2, False)
    broker.server.limit_file_size()
    assert wire.expect(spec.Basic.Ack).method.delivery_tag == 1


def test_backlog_that_cannot_be_written_is_kept_and_publishers_go_on_later(new_broker):
    broker = new_broker(*LITTLE_MEMORY)
    queue, wire, bodies = broker.queue(), broker.confirming_wire(), bulky(1, 4 << 20)
    broker.server.limit_file_size(0)
    early = broker.wire()
    early.publish("", queue, bodies[0], delivery_mode=TRANSIENT)
    early.flush()
    wait_for_alarm(broker)
    broker.ready(queue)  # a round trip, in which the alarm reaches the shards
    wire.publish("", queue, b"held")
    assert wire.expect(spec.Connection.Blocked).method.reason == "the disk is failing"
    broker.server.limit_file_size()
    assert wire.poll(RECOVERY_S).is_a(spec.Connection.Unblocked)
    wire.expect(spec.Basic.Ack)
    broker.expect_bodies(queue, [*bodies, b"held"])


def test_segment_that_cannot_be_removed_goes_once_the_fault_ends(new_broker):
    broker = new_broker(*LITTLE_MEMORY, shards=1)
    broker.store([queue := broker.queue()], bulky(100))
    broker.until(lambda: broker.folder.files("segments/*.segment"))
    (path := broker.folder.files("segments/*.segment")[0]).unlink()
    path.mkdir()  # which not even root can unlink
    broker.ch.queue_purge(queue)
    wait_for_alarm(broker)
    path.rmdir()
    path.touch()
    until(lambda: not path.exists(), RECOVERY_S)


def test_declaration_that_cannot_be_stored_is_refused(new_broker):
    broker = new_broker()
    before, refused, wire = broker.queue(), broker.name(), broker.wire()
    broker.server.limit_file_size(0)
    wire.send(spec.Queue.Declare(queue=refused, durable=True))
    assert wire.expect(spec.Connection.Close).method.reply_code == 541
    assert not broker.exists(refused)
    broker.server.limit_file_size()
    after = broker.queue()
    broker.restart("kill")
    assert [broker.exists(queue) for queue in (before, refused, after)] == [True, False, True]


def answer_to(broker, method):
    (wire := broker.wire()).send(method)
    answer = wire.poll(RECOVERY_S).method
    return getattr(answer, "reply_code", "ok")


def test_nothing_is_promised_about_an_object_whose_change_may_have_been_stored(new_broker):
    broker = new_broker()
    bound, deleted, exchange = broker.queue(), broker.queue(), broker.name()
    declare, bind = spec.Exchange.Declare(exchange=exchange, durable=True), {"queue": bound, "exchange": "amq.fanout"}
    assert [answer_to(broker, method) for method in (declare, spec.Queue.Bind(routing_key="k", **bind))] == ["ok"] * 2
    broker.server.limit_file_size(0)
    for refused, changing_nothing in [
        (spec.Queue.Unbind(routing_key="k", **bind), spec.Queue.Bind(routing_key="k", **bind)),
        (spec.Queue.Bind(routing_key="new", **bind), spec.Queue.Unbind(routing_key="new", **bind)),
        (spec.Exchange.Delete(exchange=exchange), declare),
        (spec.Queue.Delete(queue=deleted), spec.Queue.Delete(queue=deleted)),
    ]:
        assert [answer_to(broker, refused), answer_to(broker, changing_nothing)] == [541, 541]
    assert answer_to(broker, spec.Queue.Declare(queue=bound, durable=True)) == "ok"

    def is_deleted_for_good():
        assert answer_to(broker, spec.Queue.Declare(exclusive=True)) == "ok"  # which must not put the retry off
        time.sleep(0.1)
        return answer_to(broker, spec.Queue.Delete(queue=deleted)) == "ok"

    broker.server.limit_file_size()
    until(is_deleted_for_good, RECOVERY_S)
    broker.restart("kill")
    assert not broker.exists(deleted)


def test_blocked_client_that_gives_up_its_close_frees_its_queues(new_broker):
    broker = new_broker("--disk-free-min", "1000PiB")
    queue, wire = broker.name(), broker.confirming_wire()
    wire.call(spec.Queue.Declare(queue=queue, exclusive=True), spec.Queue.DeclareOk)
    wire.publish("", queue, b"m")
    wire.expect(spec.Connection.Blocked)
    wire.send(spec.Connection.Close(200, "", 0, 0), channel=0)
    wire.expect_silence()
    wire.sock.close()

    def is_gone():
        return (
            broker.wire().call(spec.Queue.Declare(queue=queue, passive=True), spec.Channel.Close).method.reply_code
            == 404
        )

    broker.until(is_gone)
