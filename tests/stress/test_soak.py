"""Mixed traffic with churn, for SOAK_MINUTES. Memory, descriptors and disk must end where they were early on."""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
from pika import spec

from management import Api
from rig import MIB, PERSISTENT, Rig
from streams import PATIENCE_S, Feed, Sink, pump
from waiting import until
from wire import Wire

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
#: How far the last quarter's median and least may lie above the second's.
DRIFT_MAX = {"memory": 8 * MIB, "descriptors": 4, "disk": 32 * MIB}

#: Gets a connection of its own, which is then cut, and a name that no other round has had.
Round = Callable[[Rig, Wire, str], None]


def declare(wire: Wire, name: str, arguments: dict[str, object] | None = None, **flags: bool) -> str:
    return wire.call(spec.Queue.Declare(queue=name, arguments=arguments, **flags), spec.Queue.DeclareOk).method.queue


def delete(rig: Rig, *queues: str) -> int:
    """Gives the number of messages that they had."""
    wire = Wire(rig.params)
    answers = [wire.call(spec.Queue.Delete(queue=queue), spec.Queue.DeleteOk) for queue in queues]
    wire.close()
    return sum(answer.method.message_count for answer in answers)


def fill(rig: Rig, exchange: str, key: str, count: int, size: int, **properties: object) -> None:
    pump(feed := Feed(Wire(rig.params), exchange, key, count, size, **properties))
    feed.wire.close()


def work_queue(rig: Rig, wire: Wire, _: str) -> None:
    """A lasting queue, whose first worker dies with deliveries in hand."""
    queue, dying = declare(wire, "work", {"x-queue-type": "quorum"}, durable=True), Wire(rig.params)
    fill(rig, "", queue, 1000, 512)
    dying.qos(50)
    dying.consume(queue)
    dying.deliveries(50)
    dying.sock.close()
    pump(sink := Sink(wire, [queue], 1000, no_ack=False))
    assert sorted(sink.numbers) == list(range(1000))
    wire.send(spec.Basic.Ack(1000, multiple=True))
    wire.close()


def subscriber(rig: Rig, wire: Wire, name: str) -> None:
    wire.call(spec.Exchange.Declare(exchange=name, type="topic", auto_delete=True), spec.Exchange.DeclareOk)
    queue = declare(wire, "", exclusive=True)
    wire.call(spec.Queue.Bind(queue=queue, exchange=name, routing_key=f"{name}.#"), spec.Queue.BindOk)
    fill(rig, name, f"{name}.news", 300, 64)
    pump(Sink(wire, [queue], 150, no_ack=False))


def remote_call(_: Rig, wire: Wire, name: str) -> None:
    wire.consume("amq.rabbitmq.reply-to", no_ack=True)
    wire.consume(declare(wire, name, auto_delete=True), no_ack=True)
    wire.publish("", name, b"request", reply_to="amq.rabbitmq.reply-to")
    wire.publish("", wire.expect(spec.Basic.Deliver).properties.reply_to, b"reply")
    assert wire.expect(spec.Basic.Deliver).body == b"reply"
    wire.send(spec.Queue.Declare(queue="missing", passive=True))
    wire.expect_channel_error(404)


def transactions(_: Rig, wire: Wire, name: str) -> None:
    """Ends with one open, and with half a message."""
    declare(wire, name, {"x-max-priority": 3, "x-expires": 10_000}, durable=True)
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    for ending in (spec.Tx.Commit(), spec.Tx.CommitOk), (spec.Tx.Rollback(), spec.Tx.RollbackOk), None:
        for number in range(40):
            wire.publish("", name, bytes(10_000), delivery_mode=PERSISTENT, priority=number % 4)
        if ending:
            wire.call(*ending)
    wire.send(spec.Basic.Publish(routing_key=name))
    wire.header(MIB)
    wire.flush()


def dead_letters(rig: Rig, wire: Wire, name: str) -> None:
    dead = declare(wire, f"{name}.dead", durable=True)
    target = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    declare(wire, name, {"x-message-ttl": 100, "x-max-length": 100, **target}, durable=True)
    fill(rig, "", name, 300, 256, delivery_mode=PERSISTENT)
    pump(Sink(wire, [dead], 300))
    assert delete(rig, name, dead) == 0


def backlog(rig: Rig, wire: Wire, name: str) -> None:
    """More than stays in memory."""
    fill(rig, "", declare(wire, name, durable=True), 10_000, 4096, delivery_mode=PERSISTENT)
    pump(sink := Sink(wire, [name], 10_000))
    assert sink.numbers == list(range(10_000))
    assert delete(rig, name) == 0


def large_fanout(rig: Rig, wire: Wire, name: str) -> None:
    wire.call(spec.Exchange.Declare(exchange=name, type="fanout", auto_delete=True), spec.Exchange.DeclareOk)
    queues = [declare(wire, f"{name}.{number}", durable=True) for number in range(20)]
    for queue in queues:
        wire.call(spec.Queue.Bind(queue=queue, exchange=name), spec.Queue.BindOk)
    fill(rig, name, "", 20, MIB, delivery_mode=PERSISTENT)
    pump(Sink(wire, queues[:2], 40))
    assert delete(rig, *queues) == 18 * 20


def operator(rig: Rig, _: Wire, name: str) -> None:
    api = Api(rig.server.http_url, vhost=name)
    with api.session:
        api.put("vhosts/{v}")
        api.put("policies/{v}/cap", {"pattern": f"^{name}", "definition": {"max-length": 10}})
        api.put(f"queues/{{v}}/{name}", {"durable": True})
        for path in "/metrics", "overview", "queues", "connections":
            assert api.status("GET", path) == 200
        api.delete("vhosts/{v}")


PAUSES_S: dict[Round, float] = {
    work_queue: 0.5,
    subscriber: 0.2,
    remote_call: 0.1,
    transactions: 1,
    dead_letters: 1,
    backlog: 13,
    large_fanout: 11,
    operator: 2,
}


def repeat(rig: Rig, kind: Round, stopping: threading.Event) -> int:
    for number in itertools.count(1):
        wire = Wire(rig.params)
        kind(rig, wire, f"{kind.__name__}-{number}")
        wire.sock.close()
        if stopping.wait(PAUSES_S[kind]):
            break
    return number


@pytest.mark.time_limit(int(SECONDS) + 300)
def test_soak(new_rig: Callable[..., Rig]) -> None:
    # The log has a line for each cut connection, which is no flood over this long.
    rig, stopping = new_rig(env={"RUST_LOG": "warn,shardmq::cli=info"}), threading.Event()
    gauges = {"memory": rig.memory, "descriptors": rig.descriptors, "disk": lambda: rig.disk("**/*")}
    samples: dict[str, list[int]] = {name: [] for name in gauges}
    with rig.overload(), ThreadPoolExecutor(len(PAUSES_S)) as threads:
        descriptors, end = rig.descriptors(), time.monotonic() + SECONDS
        clients = {kind.__name__: threads.submit(repeat, rig, kind, stopping) for kind in PAUSES_S}
        try:
            while time.monotonic() < end and not any(client.done() for client in clients.values()):
                for name, gauge in gauges.items():
                    samples[name].append(gauge())
                time.sleep(1)
        finally:
            stopping.set()
        print("\nrounds:", {name: client.result() for name, client in clients.items()})
        api = Api(rig.server.http_url)
        with api.session:
            overview = api.get("overview")
            churn = {kind: overview["churn_rates"][f"{kind}_created"] for kind in ("connection", "queue")}
            print("published:", overview["message_stats"]["publish"], "created:", churn)
            until(lambda: api.get("overview")["object_totals"]["queues"] == 10, PATIENCE_S)
        # Each shard has opened a journal since.
        until(lambda: rig.descriptors() <= descriptors + 2, PATIENCE_S)
        rig.expect_empty_disk()

    for name, values in samples.items():
        size, unit = len(values) // 4, 1 if name == "descriptors" else MIB
        quarters = [values[number * size : (number + 1) * size] for number in range(4)]
        for figure in min, statistics.median, max:
            print(f"{name}, {figure.__name__} of each quarter:", *(f"{figure(it) / unit:.0f}" for it in quarters))
        for figure in min, statistics.median:
            assert figure(quarters[3]) <= figure(quarters[1]) + DRIFT_MAX[name], f"{name} grows"
