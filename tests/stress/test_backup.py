"""Backups at full size: their memory, their speed, and what they cost a bystander."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pika import spec

from backups import BALLAST, FAILED, LAST_PASS, Download, RetryLoop, back_up, restore
from cluster import LOCAL
from features import QUORUM, dead_letter_to, reject
from manage import Commands
from management import Api
from rig import MIB, PERSISTENT, ClusterRig, Rig
from server import BINARY, Server
from storage import StoringBroker
from streams import Feed, pump
from volume import Volume

NewRig = Callable[..., Rig]
MESSAGE_COUNT = int(os.environ.get("BACKUP_MESSAGES", 10_000_000))
ROUNDS = int(os.environ.get("BACKUP_ROUNDS", 20))
DELAY_MAX_S = 0.1
# A restore has the largest message three times: in its frame, as a message, and in its segment.
COMMAND_MEMORY_MAX = 72 * MIB
LED_HERE = {**QUORUM, **LOCAL}


def run(env: dict[str, str], *arguments: object) -> tuple[float, int]:
    """Gives the seconds that the command took, and the most memory that it was seen to have. That leaves out the
    pages of the program file, which are over 30 MiB in a debug build."""
    start, peak = time.monotonic(), 0
    with subprocess.Popen([BINARY, *arguments], env=env) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            sizes = {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines if line.endswith(" kB")}
            peak = max(peak, sizes.get("VmHWM", 0) - sizes.get("RssFile", 0))
            time.sleep(0.01)
    assert process.returncode == 0
    return time.monotonic() - start, peak


def back_up_beside_a_bystander(rig: Rig, file: Path) -> float:
    """Gives the longest time that a message took through one of the bystander's queues, which are on every shard."""
    wire, echoes = rig.wire(), [rig.queue(f"echo-{number}") for number in range(8)]
    for queue in echoes:
        wire.consume(queue, no_ack=True)
    longest_s = 0.0
    with ThreadPoolExecutor() as threads:
        backup = threads.submit(run, Commands(rig.server.http_url).env, "backup", file)
        while not backup.done():
            start = time.monotonic()
            for queue in echoes:
                wire.publish("", queue, b"echo")
            wire.deliveries(len(echoes))
            longest_s = max(longest_s, time.monotonic() - start)
            time.sleep(0.002)
    seconds, peak = backup.result()
    rig.check_memory()
    print(
        f"\nbackup of {file.stat().st_size / MIB:.0f} MiB: {seconds:.1f} s, command's peak {peak / MIB:.0f} MiB, "
        f"broker's peak {rig.peak / MIB:.0f} of {rig.memory_limit // MIB} MiB, "
        f"bystander's longest wait {longest_s * 1000:.0f} ms"
    )
    assert peak < COMMAND_MEMORY_MAX
    return longest_s


def restore_and_start(rig: Rig, file: Path) -> Rig:
    """Puts the restored folder in the place of this new broker's."""
    rig.kill()
    rig.server.data_dir /= "restored"
    seconds, peak = run({}, "restore", file, "--data-dir", rig.server.data_dir)
    print(f"restore: {seconds:.1f} s, peak {peak / MIB:.0f} MiB")
    assert peak < COMMAND_MEMORY_MAX
    rig.start()
    return rig


def fill_elsewhere(rig: Rig, names: list[str], count: int, size: int) -> None:
    """In a cluster, the queues are led by another node than the one that makes the backup."""
    for name in names:
        if isinstance(rig, ClusterRig):
            rig.cluster.broker(2).queue(LED_HERE, name=name)
        else:
            rig.queue(name)
        pump(Feed(rig.wire(), "", name, count, size, delivery_mode=PERSISTENT))


@pytest.mark.time_limit(1800)
@pytest.mark.parametrize("kind", [Rig, ClusterRig], ids=["single", "cluster"])
def test_a_long_backlog(new_rig: NewRig, tmp_path: Path, kind: type[Rig]) -> None:
    rig, file = new_rig(kind), tmp_path / "backup"
    fill_elsewhere(rig, ["backlog"], MESSAGE_COUNT, 100)
    longest_s = back_up_beside_a_bystander(rig, file)
    assert restore_and_start(new_rig(), file).drain("backlog") == list(range(MESSAGE_COUNT))
    file.unlink()
    assert longest_s < DELAY_MAX_S


@pytest.mark.parametrize("kind", [Rig, ClusterRig], ids=["single", "cluster"])
def test_the_largest_messages_in_many_queues(new_rig: NewRig, tmp_path: Path, kind: type[Rig]) -> None:
    rig, file, names = new_rig(kind, memory_mib=512), tmp_path / "backup", [f"q{number}" for number in range(20)]
    fill_elsewhere(rig, names, 2, 16 * MIB)
    back_up_beside_a_bystander(rig, file)
    copy = restore_and_start(new_rig(), file)
    assert [copy.drain(name) for name in names] == [[0, 1]] * len(names)
    file.unlink()


def test_many_short_queues(new_rig: NewRig, tmp_path: Path) -> None:
    rig, file, count = new_rig(), tmp_path / "backup", MESSAGE_COUNT // 500
    queues = [{"name": f"q{number}", "vhost": "/", "durable": True} for number in range(count)]
    ends = {"vhost": "/", "source": "amq.fanout", "destination_type": "queue", "routing_key": ""}
    bindings = [{**ends, "destination": queue["name"]} for queue in queues]
    Api(rig.server.http_url).post("definitions", {"queues": queues, "bindings": bindings})
    pump(Feed(rig.wire(), "amq.fanout", "", 3, 100, delivery_mode=PERSISTENT))
    longest_s = back_up_beside_a_bystander(rig, file)
    copy = restore_and_start(new_rig(), file)
    assert [copy.ready(queue["name"]) for queue in queues] == [3] * count
    assert longest_s < DELAY_MAX_S


def started_copy(file: Path, folder: Path) -> StoringBroker:
    return StoringBroker(restore(file, Server(folder)).start())


def test_a_retry_loop_while_leaders_are_killed_and_queues_come_and_go(new_rig: NewRig, tmp_path: Path) -> None:
    cluster, is_wanted = new_rig(ClusterRig).cluster, True

    def declare_and_delete() -> None:
        while is_wanted:
            for number in range(20):
                wire.call(
                    spec.Queue.Declare(queue=f"brief{number}", durable=True, arguments=LOCAL), spec.Queue.DeclareOk
                )
                wire.publish("", f"brief{number}", b"brief", delivery_mode=PERSISTENT)
                wire.call(spec.Queue.Delete(queue=f"brief{(number + 15) % 20}"), spec.Queue.DeleteOk)

    wire = cluster.broker(1).wire()
    with ThreadPoolExecutor() as threads, RetryLoop(cluster.brokers(), [LED_HERE] * 3, 400) as loop:
        churn = threads.submit(declare_and_delete)
        try:
            for number in range(ROUNDS):
                for queue in "work", "wait1", "wait2":
                    cluster.wait_until_replicated(queue)
                loop.await_round()
                victim, backup = 2 + number % 2, threads.submit(back_up, cluster[1], tmp_path / "backup")
                time.sleep(number * 0.005)
                cluster.kill(victim)
                backup.result()
                cluster.start(victim)
                copy = started_copy(tmp_path / "backup", tmp_path / f"copy{number}")
                # A failover may repeat a dead letter in the cluster itself.
                bodies = set(loop.restored_bodies(copy))
                copy.end()
                assert bodies == set(loop.bodies)
        finally:
            is_wanted = False
        churn.result()


def test_moves_that_never_stop(new_rig: NewRig, tmp_path: Path) -> None:
    rig, count, is_wanted = new_rig(), 10_000, True
    pump(Feed(rig.wire(), "", rig.queue("a"), count, 100, delivery_mode=PERSISTENT))
    rig.queue("b")

    def move_to_and_fro() -> None:
        api = Api(rig.server.http_url)
        while is_wanted:
            assert api.post("queues/%2F/a/move", {"to": "b"})["moved"] == count
            assert api.post("queues/%2F/b/move", {"to": "a"})["moved"] == count

    with ThreadPoolExecutor() as threads:
        moving = threads.submit(move_to_and_fro)
        try:
            for number in range(ROUNDS):
                back_up(rig.server, tmp_path / f"backup{number}")
        finally:
            is_wanted = False
        moving.result()
    for number in range(ROUNDS):
        copy = restore_and_start(new_rig(), tmp_path / f"backup{number}")
        assert sorted(copy.drain("a") + copy.drain("b")) == list(range(count))
        copy.kill()


def test_a_new_leader_has_no_hold_and_the_backup_notices(new_rig: NewRig, tmp_path: Path) -> None:
    cluster = new_rig(ClusterRig).cluster
    two = cluster.broker(2)
    for name in "a", "b":
        two.queue(LED_HERE, name=name)
        cluster.wait_until_replicated(name)
    two.store(["a"], BALLAST)
    download = Download(cluster[1])
    with ThreadPoolExecutor() as threads:
        move, source, target = download.stall_in_last_pass(threads, "a", "b")
        cluster.kill(2)
        assert move.result()["moved"] == len(BALLAST)
    copy = started_copy(download.save(tmp_path / "backup"), tmp_path / "copy")
    try:
        assert download.kinds.count(LAST_PASS) > 1
        assert set(copy.bodies(target)) == set(BALLAST) and copy.ready(source) == 0
    finally:
        copy.end()


def test_a_long_hold_does_not_keep_a_full_disk_from_being_freed(tmp_path: Path) -> None:
    with contextlib.ExitStack() as stack:
        volume = stack.enter_context(contextlib.closing(Volume(tmp_path, 256 * MIB)))
        broker = StoringBroker(Server(volume.data_dir, flags=("--disk-free-min", "8MiB")).start())
        stack.callback(broker.end)
        broker.store([broker.queue(name="a"), broker.queue(dead_letter_to("b"), name="doomed")], BALLAST)
        broker.queue(name="b")
        download, threads = Download(broker.server), stack.enter_context(ThreadPoolExecutor())
        stack.callback(download.close)
        move, source, target = download.stall_in_last_pass(threads, "a", "b")
        move.result()
        download.stall_in_last_pass(threads, target, source)
        reject(broker, "doomed")
        volume.fill()
        broker.ch.queue_delete("doomed")
        assert b"would keep a disk from being freed" in download.read_until(FAILED)
        volume.unfill()


def test_backups_during_a_rebalancing_need_no_second_attempt(new_rig: NewRig, tmp_path: Path) -> None:
    cluster = new_rig(ClusterRig).cluster
    two, api = cluster.broker(2), Api(cluster[1].http_url)
    queues = [two.queue(LED_HERE) for _ in range(60)]
    two.store(queues, [b"stays"])
    api.post("rebalance/queues", {})
    backups = 0
    while sum(queue["node"].startswith("shardmq-2@") for queue in api.get("queues")) > len(queues) // 3 + 1:
        assert back_up(cluster[1], tmp_path / "backup")["messages"] == len(queues)
        backups += 1
    assert backups > 0 and "has lost the backup's hold" not in cluster[1].output
