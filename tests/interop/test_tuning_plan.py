"""How `tuning/sweep` plans for machines larger than the one that runs the tests."""

import pytest
from lib.command import Failure
from lib.load import WORKLOADS, Result, is_load_bound, scaled_spread
from lib.plan import divide


def machine(cpus: int, threads: int = 1) -> list[list[int]]:
    """Numbers the CPUs as Linux does on x86: the first thread of every core, and then the second."""
    cores = cpus // threads
    return [list(range(core, cpus, cores)) for core in range(cores)]


@pytest.mark.parametrize(
    "cpus, threads, counts, loads",
    [
        (2, 1, [1], 1),
        (7, 1, [1, 2, 3], 4),
        (32, 1, [1, 2, 4, 8, 12, 16], 16),
        (32, 2, [1, 2, 4, 8], 16),
        (64, 1, [1, 2, 4, 8, 12, 16, 24, 32], 32),
        (64, 2, [1, 2, 4, 8, 12, 16], 32),
    ],
)
def test_each_shard_gets_a_core_that_no_load_uses(cpus: int, threads: int, counts: list[int], loads: int) -> None:
    plan, cores = divide(machine(cpus, threads)), cpus // threads
    assert (plan.counts, len(set(plan.load_cpus))) == (counts, loads)
    shard_cores = {cpu % cores for cpu in plan.shard_cpus[: counts[-1]]}
    assert len(shard_cores) == counts[-1] and shard_cores.isdisjoint(cpu % cores for cpu in plan.load_cpus)


def test_threads_with_neighbouring_numbers_stay_together() -> None:
    plan = divide([[0, 1], [2, 3], [4, 5], [6, 7]])
    assert (plan.shard_cpus, plan.load_cpus) == ([0, 2, 1, 3], [4, 5, 6, 7])


@pytest.mark.parametrize(
    "threads, shard_cpus, loads, expected",
    [
        (1, 1, None, (1, 31)),
        (1, 24, None, (24, 8)),
        (1, None, 4, (28, 4)),
        (1, 4, 4, (4, 4)),
        (2, None, 4, (24, 4)),
        (2, None, 20, (12, 20)),
        (2, 16, None, (16, 16)),
        (2, 16, 16, (16, 16)),
        (2, 24, 8, (24, 8)),
    ],
)
def test_either_side_can_be_set(
    threads: int, shard_cpus: int | None, loads: int | None, expected: tuple[int, int]
) -> None:
    plan = divide(machine(32, threads), shard_cpus, loads)
    assert (len(plan.shard_cpus), len(plan.load_cpus)) == expected
    assert set(plan.shard_cpus).isdisjoint(plan.load_cpus)


@pytest.mark.parametrize("shard_cpus, loads", [(32, None), (None, 32), (20, 13)])
def test_more_cpus_than_there_are_is_refused(shard_cpus: int | None, loads: int | None) -> None:
    with pytest.raises(Failure, match="too few"):
        divide(machine(32), shard_cpus, loads)


def test_one_cpu_is_shared() -> None:
    plan = divide(machine(1))
    assert (plan.shard_cpus, plan.load_cpus, plan.counts) == ([0], [0], [1])


def test_the_workload_grows_with_the_shards() -> None:
    assert scaled_spread(shards=16, loads=16) == WORKLOADS["spread"]
    assert "--queues 128 --producers 16 " in scaled_spread(shards=32, loads=32)
    assert "--queues 256 --producers 128 --consumers 128 " in scaled_spread(shards=64, loads=1)


def test_a_busy_load_is_the_limit_unless_it_spins_for_a_rate() -> None:
    busy, idle = (Result(1, 1, 1, 1, load_cpu) for load_cpu in (0.97, 0.6))
    assert is_load_bound(busy, []) and not is_load_bound(idle, []) and not is_load_bound(busy, ["--rate=100"])
