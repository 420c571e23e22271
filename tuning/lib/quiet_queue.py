"""The latency of a queue with little traffic, beside other work on its shard."""

import multiprocessing
import os
import select
import statistics
import time
from collections.abc import Callable

from . import wire
from .broker import Broker
from .command import Failure, Figures
from .wire import Connection

PROBE_INTERVAL_S = 0.001


def subscriber(broker: Broker, queue: str) -> Connection:
    connection = Connection(broker.address)
    connection.call(wire.declare(queue, wire.EXCLUSIVE) + wire.consume_without_acks(queue), 2)
    return connection


def quiet_queue(broker: Broker, seconds: float, label: str, disturb: Callable[[], object]) -> Figures:
    """Times a message each millisecond from publish to delivery, while another process repeats `disturb`."""

    def repeat() -> None:
        # This process shares the client's CPU, so it runs at idle priority to avoid delaying the probe.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while True:
            disturb()

    queue = f"quiet {label}"
    connection = subscriber(broker, queue)
    other = multiprocessing.get_context("fork").Process(target=repeat)
    other.start()
    try:
        time.sleep(seconds / 10)
        begin, cpu_before = time.perf_counter(), broker.cpu_seconds()
        waits = probe(connection, queue, max(round(seconds / PROBE_INTERVAL_S), 2))
        busy = (broker.cpu_seconds() - cpu_before) / (time.perf_counter() - begin)
        if not other.is_alive():
            raise Failure(f"the load failed while the quiet queue was timed {label}")
    finally:
        other.kill()
        other.join()
    yield f"Quiet queue {label}: p99 (ms)", statistics.quantiles(waits, n=100, method="inclusive")[-1] * 1e3
    yield f"Quiet queue {label}: longest (ms)", max(waits) * 1e3
    yield f"Quiet queue {label}: broker's CPU (% of a core)", busy * 100


def probe(connection: Connection, queue: str, count: int) -> list[float]:
    """Returns each message's latency. Messages go out on schedule, whether or not earlier ones have come back."""
    message, begin = wire.publish(queue, bytes(256)), time.perf_counter()
    sent: list[float] = []
    waits: list[float] = []
    while len(waits) < count:
        early = begin + len(sent) * PROBE_INTERVAL_S - time.perf_counter() if len(sent) < count else wire.TIMEOUT_S
        if connection.unread or select.select([connection.socket], [], [], max(early, 0))[0]:
            connection.receive(3)
            waits.append(time.perf_counter() - sent[len(waits)])
        elif len(sent) < count:
            sent.append(time.perf_counter())
            connection.socket.sendall(message)
        else:
            raise Failure("a message never came back")
    return waits
