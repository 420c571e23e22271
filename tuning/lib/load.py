"""The named workloads, and one run of `shardmq perf`."""

import contextlib
import json
import math
import os
import signal
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from subprocess import PIPE
from typing import Any

from .broker import affinity
from .command import Failure

STORED = "--size 1KiB --persistent --confirm"
WORK = "--size 256 --producers 4 --consumers 4 --prefetch 200 --ack-every 1"
SPREAD = "--size 256 --queues {queues} --producers {clients} --consumers {clients} --prefetch 500 --ack-every 50"
WORKLOADS = {
    "small": "--size 16",
    "1k": "--size 1KiB",
    "64k": "--size 64KiB --backlog 200",
    "work": WORK,
    "headers": f"{WORK} --headers 12",
    "fair": "--size 256 --producers 2 --consumers 64 --prefetch 1 --ack-every 1 --backlog 2000",
    "one-by-one": "--size 256 --confirm 1 --prefetch 1 --ack-every 1 --backlog 1",
    "crowd": "--size 256 --queues 400 --producers 400 --consumers 400 --sticky --confirm 1 --prefetch 10 --ack-every 1",
    "fanout": "--size 256 --exchange fanout --queues 50 --consumers 10",
    "topic": "--size 256 --exchange topic --bindings 2000 --queues 16 --consumers 4",
    "spread": SPREAD.format(queues=64, clients=16),
    "durable": f"{STORED} 1000 --queues 4 --producers 4 --consumers 4 --sticky --prefetch 1000 --ack-every 100",
    "durable-spread": f"{STORED} 100 --queues 1000 --producers 16 --consumers 16 --prefetch 100 --ack-every 1",
    "durable-one": f"{STORED} 1 --prefetch 100 --ack-every 1",
    "latency": "--size 256 --rate 10000 --prefetch 200 --ack-every 1",
    "handshakes": "--handshakes 16",
}
DELAYED = "--size 256 --persistent --confirm 1000 --producers 4 --consumers 0 --exchange delayed --delay"
#: These run only when they are named, since not every broker has the exchange.
OPTIONAL_WORKLOADS = {"delayed": f"{DELAYED} 1h", "delayed-random": f"{DELAYED} 1h..20d"}
#: A hash places the queues, so it takes several for each shard to even out the work.
QUEUES_PER_SHARD, CLIENTS_PER_SHARD = 4, 2
#: A run's rate is the first of these that is not 0.
RATES = "handshakes_per_second", "received_per_second", "published_per_second"
SATURATED = 0.9


@dataclass
class Result:
    per_second: float
    p50_us: float
    p99_us: float
    #: This is 0 if the broker's process is not known.
    broker_cpu_ns: float
    #: The share of one core that the busiest load generator used.
    load_cpu: float

    @staticmethod
    def median(runs: Iterable["Result"]) -> "Result":
        results = list(runs)
        return Result(*(statistics.median(getattr(run, field.name) for run in results) for field in fields(Result)))


def scaled_spread(shards: int, loads: int) -> str:
    """The flags of `spread` for each load, so that every producer reaches nearly every shard, and no shard idles."""
    clients = max(16, math.ceil(CLIENTS_PER_SHARD * shards / loads))
    return SPREAD.format(queues=max(64, QUEUES_PER_SHARD * shards), clients=clients)


def is_load_bound(result: Result, flags: Sequence[str]) -> bool:
    """With a set rate, a load generator spins between messages, so its CPU time says nothing."""
    return result.load_cpu >= SATURATED and not has_flag(flags, "--rate")


def has_flag(flags: Sequence[str], *names: str) -> bool:
    return any(flag.partition("=")[0] in names for flag in flags)


def measure(binary: str, url: str, flags: Sequence[str], seconds: float, cpus: Sequence[int], pid: int = 0) -> Result:
    """Runs one load on each of `cpus`, all at once and each with queues of its own."""
    arguments = list(flags)
    arguments += [] if has_flag(flags, "--count", "--duration") else ["--duration", f"{round(seconds * 1000)}ms"]
    arguments += ["--broker-pid", str(pid)] if pid else []
    summaries = run_loads(binary, url, arguments, cpus)
    latencies = [summary["latency_us"] or {"p50": 0, "p99": 0} for summary in summaries]
    return Result(
        per_second=sum(next((summary[rate] for rate in RATES if summary.get(rate)), 0) for summary in summaries),
        p50_us=max(latency["p50"] for latency in latencies),
        p99_us=max(latency["p99"] for latency in latencies),
        # Each load generator divides all of the broker's CPU time by only its own messages.
        broker_cpu_ns=statistics.harmonic_mean([it["broker_cpu_ns"] or 0 for it in summaries]) / len(summaries),
        load_cpu=max(summary["load_cpu"] for summary in summaries),
    )


def run_loads(binary: str, url: str, arguments: Sequence[str], cpus: Sequence[int]) -> list[dict[str, Any]]:
    # Rates can be added up only if they cover the same time, so each load waits until all have connected.
    command = [binary, "perf", "--json", *arguments, *["--start-on-input"] * (len(cpus) > 1)]
    # The URL goes in a variable, to keep its password out of the process list.
    environment = {**os.environ, "AMQP_URL": url}
    with contextlib.ExitStack() as stack:
        loads = []
        for cpu in cpus:
            with affinity([cpu]):
                load = subprocess.Popen(command, bufsize=0, env=environment, stdin=PIPE, stdout=PIPE, stderr=PIPE)
            loads.append(stack.enter_context(load))
            # An interrupted load still deletes its queues.
            stack.callback(load.send_signal, signal.SIGINT)
        first_lines = [load.stderr.readline() if load.stderr else b"" for load in loads]
        for load in loads:
            if load.stdin:
                load.stdin.close()
                load.stdin = None
        outputs = [load.communicate() for load in loads]
    for load, first_line, (_, log) in zip(loads, first_lines, outputs, strict=True):
        if load.returncode:
            _, _, cause = (first_line + log).decode(errors="replace").partition("error: ")
            raise Failure(f"`shardmq perf {' '.join(arguments)}` failed: {cause.strip()}")
    return [json.loads(output) for output, _ in outputs]
