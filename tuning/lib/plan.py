"""Divides the CPUs between a broker's shards and the load generators."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path

from .command import Failure

#: The CPUs of one physical core. There are several if it has hardware threads.
Core = Sequence[int]


@dataclass
class Plan:
    #: The first thread of each core comes before any second thread, so shards share a core only when they must.
    shard_cpus: list[int]
    #: Each runs one load generator.
    load_cpus: list[int]
    #: The shard counts that are worth measuring.
    counts: list[int]


def usable_cores() -> list[Core]:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        except OSError:
            siblings = f"only {cpu}"
        cores.setdefault(siblings, []).append(cpu)
    return list(cores.values())


def divide(cores: Sequence[Core], shard_cpus: int | None = None, loads: int | None = None) -> Plan:
    """By default each side gets half of the cores, since a message costs the load about as much as the broker."""
    if len(cores) == 1:
        # Nothing can be kept apart, so the two sides take its first and its last thread.
        own, others = [cores[0][:1]], [cores[0][-1:]]
    else:
        # A side that is set gets a core for each CPU, up to half of the cores. Beyond that it takes every thread.
        half = len(cores) // 2
        fewest, most = cores_with(shard_cpus or 1, cores), len(cores) - cores_with(loads or 1, cores[::-1])
        if shard_cpus:
            wanted = min(shard_cpus, half)
        else:
            wanted = len(cores) - min(loads, half) if loads else half
        cut = max(1, min(max(wanted, fewest), most))
        own, others = list(cores[:cut]), list(cores[cut:])
    for_shards, for_loads = first_threads_first(own), first_threads_first(others[::-1])
    if (shard_cpus or 0) > len(for_shards) or (loads or 0) > len(for_loads):
        raise Failure(
            f"{sum(map(len, cores))} CPUs on {len(cores)} cores are too few to give the shards and the loads cores "
            "of their own\nhelp: lower --shard-cpus or --loads"
        )
    return Plan(for_shards[:shard_cpus], sorted(for_loads[:loads]), steps_up_to(shard_cpus or len(own)))


def cores_with(cpus: int, cores: Sequence[Core]) -> int:
    """Counts how many of the first cores it takes to have that many CPUs."""
    return 1 + sum(total < cpus for total in accumulate(map(len, cores)))


def first_threads_first(cores: Sequence[Core]) -> list[int]:
    return [cpu for threads in zip_longest(*cores) for cpu in threads if cpu is not None]


def steps_up_to(largest: int) -> list[int]:
    """The counts double, with a half step from 8 on, where a curve usually bends."""
    powers = [2**power for power in range(largest.bit_length())]
    steps = {*powers, *(power * 3 // 2 for power in powers if power >= 8), largest}
    return sorted(step for step in steps if step <= largest)
