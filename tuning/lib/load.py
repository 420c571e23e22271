"""The named workloads, and one run of `shardmq perf`."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from .broker import affinity
from .command import Failure

STORED = "--size 1KiB --persistent --confirm"
WORKLOADS = {
    "small": "--size 16",
    "1k": "--size 1KiB",
    "64k": "--size 64KiB --backlog 200",
    "work": "--size 256 --producers 4 --consumers 4 --prefetch 200 --ack-every 1",
    "fanout": "--size 256 --exchange fanout --queues 50 --consumers 10",
    "topic": "--size 256 --exchange topic --bindings 2000 --queues 16 --consumers 4",
    "spread": "--size 256 --queues 64 --producers 16 --consumers 16 --prefetch 500 --ack-every 50",
    "durable": f"{STORED} 1000 --queues 4 --producers 4 --consumers 4 --sticky --prefetch 1000 --ack-every 100",
    "durable-spread": f"{STORED} 100 --queues 1000 --producers 16 --consumers 16 --prefetch 100 --ack-every 1",
    "durable-one": f"{STORED} 1 --prefetch 100 --ack-every 1",
    "latency": "--size 256 --rate 10000 --prefetch 200 --ack-every 1",
}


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


def measure(binary: str, url: str, flags: Sequence[str], seconds: float, cpus: Sequence[int], pid: int = 0) -> Result:
    """Runs one load on each of `cpus`, all at once and each with queues of its own."""
    command = [binary, "perf", "--json", *flags]
    command += [] if {"--count", "--duration"} & set(flags) else ["--duration", f"{round(seconds * 1000)}ms"]
    command += ["--broker-pid", str(pid)] if pid else []
    loads = []
    for cpu in cpus:
        with affinity([cpu]):
            # The URL goes in a variable, to keep its password out of the process list.
            environment = {**os.environ, "AMQP_URL": url}
            loads.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
    summaries = []
    for load, (output, log) in [(load, load.communicate()) for load in loads]:
        if load.returncode:
            _, _, cause = log.decode(errors="replace").partition("error: ")
            raise Failure(f"`shardmq perf {' '.join(flags)}` failed: {cause.strip()}")
        summaries.append(json.loads(output))
    latencies = [summary["latency_us"] or {"p50": 0, "p99": 0} for summary in summaries]
    return Result(
        per_second=sum(summary["received_per_second"] or summary["published_per_second"] for summary in summaries),
        p50_us=max(latency["p50"] for latency in latencies),
        p99_us=max(latency["p99"] for latency in latencies),
        # Each load generator divides all of the broker's CPU time by only its own messages.
        broker_cpu_ns=statistics.harmonic_mean([it["broker_cpu_ns"] or 0 for it in summaries]) / len(summaries),
        load_cpu=max(summary["load_cpu"] for summary in summaries),
    )
