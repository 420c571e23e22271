"""Runs each job at a usual size and at ten times that, each on a new broker, and compares what they cost it."""

import itertools
from collections.abc import Callable

import pytest
from pika import spec

from management import Api
from rig import MIB, Rig
from streams import PATIENCE_S, Feed, Sink, pump
from waiting import until
from wire import Wire

Job = Callable[[Rig, int], None]
#: A job that grew with the square of its size would take a hundred times as much.
GROWTH_MAX = 20
#: Less than these is noise.
CPU_S_MIN, MEMORY_MIN = 0.01, 4 * MIB


def start_consumers(wire: Wire, queue: str, count: int, arguments: Callable[[int], object] = lambda _: None) -> None:
    for number in range(count):
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=str(number), nowait=True, arguments=arguments(number)))
    wire.barrier()


def consumers_of_one_queue(rig: Rig, count: int) -> None:
    start_consumers(wire := rig.wire(), rig.queue("q"), count)
    wire.close()


def consumers_of_different_priorities(rig: Rig, count: int) -> None:
    start_consumers(wire := rig.wire(), rig.queue("q"), count, lambda number: {"x-priority": number})
    wire.close()


def consumers_that_stand_by(rig: Rig, count: int) -> None:
    start_consumers(wire := rig.wire(), rig.queue("q", {"x-single-active-consumer": True}), count)
    wire.close()


def consumers_behind_a_global_prefetch(rig: Rig, count: int) -> None:
    queue, wire = rig.queue("q"), rig.wire()
    wire.qos(1, global_qos=True)
    start_consumers(wire, queue, count)
    pump(Feed(rig.wire(), "", queue, 2 * count, 16))
    wire.close()


def connections(rig: Rig, count: int) -> None:
    wires = rig.crowd(count)
    for wire in wires:
        wire.send(spec.Connection.Close(200, "", 0, 0), channel=0)
        wire.flush()
    for wire in wires:
        wire.expect(spec.Connection.CloseOk)


def channels_of_ten_connections(rig: Rig, count: int) -> None:
    wires = [rig.wire() for _ in range(10)]
    for wire in wires:
        for channel in range(2, count + 2):
            wire.send(spec.Channel.Open(), channel)
    for wire in wires:
        wire.close()


def exclusive_queues_with_a_binding(rig: Rig, count: int) -> None:
    """On many channels, so that the catalog takes them in batches."""
    wire, channels = rig.wire(), range(2, 102)
    for channel in channels:
        wire.open_channel(channel)
    for name, channel in zip(map(str, range(count)), itertools.cycle(channels)):
        wire.send(spec.Queue.Declare(queue=name, exclusive=True, nowait=True), channel)
        wire.send(spec.Queue.Bind(queue=name, exchange="amq.topic", routing_key=f"a.{name}.#"), channel)
    for _ in range(count):
        wire.expect(spec.Queue.BindOk)
    wire.close()


def messages_in_a_transaction(rig: Rig, count: int) -> None:
    queue, wire = rig.queue("q"), rig.wire()
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    wire.publish("", queue, bytes(256), delivery_mode=2)
    wire.outgoing *= count
    wire.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    assert rig.ready(queue) == count


def deliveries_settled_last_first(rig: Rig, count: int) -> None:
    queue, wire = rig.queue("q"), rig.wire()
    pump(Feed(rig.wire(), "", queue, count, 16), Sink(wire, [queue], count, no_ack=False))
    wire.send(spec.Basic.Qos(prefetch_count=1, global_qos=True))
    for tag in range(count, 0, -1):
        wire.send(spec.Basic.Reject(tag, requeue=tag % 2 == 0))
    wire.close()
    assert rig.ready(queue) == count // 2


def bytes_in_a_body(rig: Rig, size: int) -> None:
    queue = rig.queue("q")
    pump(Feed(rig.wire(), "", queue, 4, size, delivery_mode=2), Sink(rig.wire(), [queue], 4))


def headers_of_a_dead_letter(rig: Rig, count: int) -> None:
    queue = rig.queue("q", {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"})
    headers = {f"h{number}": number for number in range(count)}
    feed = Feed(rig.wire(), "", queue, 50, 16, headers=headers)
    pump(feed, Sink(rig.wire(), [rig.queue("dead", bind="amq.fanout")], 50))


def queues_of_a_fanout(rig: Rig, count: int) -> None:
    queues = [str(number) for number in range(count)]
    for queue in queues:
        rig.control.send(spec.Queue.Declare(queue=queue, nowait=True))
        rig.control.send(spec.Queue.Bind(queue=queue, exchange="amq.fanout", nowait=True))
    rig.control.barrier()
    pump(Feed(rig.wire(), "amq.fanout", "", 50, 256), Sink(rig.wire(), queues, 50 * count))


def bytes_in_a_pattern(rig: Rig, size: int) -> None:
    pattern = "|".join(f"^q{number * 7919 % 10**6:06}$" for number in range(size // 10))
    api = Api(rig.server.http_url)
    api.put("policies/%2F/p", {"pattern": pattern, "definition": {"max-length": 1}})
    rig.queue("q000000")
    until(lambda: api.get("queues/%2F/q000000")["policy"] == "p", PATIENCE_S)


def queues_in_an_http_body(rig: Rig, count: int) -> None:
    queues = [{"vhost": "/", "name": str(number), "durable": True} for number in range(count)]
    Api(rig.server.http_url).post("definitions", {"queues": queues})
    assert rig.ready(str(count - 1)) == 0


USUAL_SIZES: dict[Job, int] = {
    connections: 1000,
    channels_of_ten_connections: 200,
    consumers_of_one_queue: 5000,
    consumers_of_different_priorities: 5000,
    consumers_that_stand_by: 5000,
    consumers_behind_a_global_prefetch: 5000,
    exclusive_queues_with_a_binding: 1000,
    messages_in_a_transaction: 20_000,
    deliveries_settled_last_first: 20_000,
    bytes_in_a_body: 1_600_000,
    headers_of_a_dead_letter: 1000,
    queues_of_a_fanout: 200,
    bytes_in_a_pattern: 6500,
    queues_in_an_http_body: 2000,
}


def test_consumer_past_the_limit_is_refused(new_rig: Callable[..., Rig]) -> None:
    rig = new_rig(memory_mib=2048, shards=1)
    start_consumers(wire := rig.wire(), queue := rig.queue("q"), 100_000)
    wire.send(spec.Basic.Consume(queue=queue))
    wire.expect_connection_error(530, "maximum (100000) of consumers")


def cost(rig: Rig, job: Job, size: int) -> tuple[float, int]:
    """The broker's CPU time, and how far its peak of memory is above what it had at rest."""
    # A first login's hash takes more memory than most jobs. This waits for that to go back, and forgets the peak.
    until(lambda: rig.memory("RssAnon") < 16 * MIB, PATIENCE_S)
    rig.forget_peak()
    cpu_s, memory = rig.cpu_seconds(), rig.memory()
    job(rig, size)
    return rig.cpu_seconds() - cpu_s, rig.memory("VmHWM") - memory


@pytest.mark.parametrize("job", USUAL_SIZES, ids=lambda job: job.__name__)
def test_cost_grows_no_faster_than_the_job(new_rig: Callable[..., Rig], job: Job) -> None:
    size = USUAL_SIZES[job]
    (cpu_s, memory), (more_cpu_s, more_memory) = (
        cost(new_rig(memory_mib=2048, shards=1), job, it) for it in (size, 10 * size)
    )
    print(
        f"\n| {job.__name__.replace('_', ' ').capitalize()} | {size:,} | {cpu_s * 1e3:,.0f} | {more_cpu_s * 1e3:,.0f} "
        f"| {memory / MIB:.1f} | {more_memory / MIB:.1f} |"
    )
    assert more_cpu_s < GROWTH_MAX * max(cpu_s, CPU_S_MIN)
    assert more_memory < GROWTH_MAX * max(memory, MEMORY_MIN)
