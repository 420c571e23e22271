"""A broker under a cap on memory, and what every case of overload demands of it."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pika
from pika import spec

from cluster import Cluster
from server import Server
from streams import NUMBER, PATIENCE_S, Sink, pump
from waiting import until
from wire import PROTOCOL_HEADER, Wire

MIB = 1 << 20
PERSISTENT = 2
SERVICE_S = 10  # a client that waits longer does not count as served
LOG_LINES_MAX = 500
# A case may declare a thousand queues. Over HTTP, the audit trail has the request as well as the queue.
OWN_TOPOLOGY = re.compile(r'"event":"((queue|binding)\.created"|http\.request".*/api/queues/.*status\\":201)')
LEFT_IN_SEGMENTS_MAX = 4 * MIB  # the bystander's
LEFT_ON_DISK_MAX = 160 * MIB  # with the journals, which the bystander keeps from going quiet


class Rig:
    """The process is killed as soon as it is seen above its `--memory-limit`, as a container would be."""

    def __init__(
        self,
        folder: Path,
        memory_mib: int = 256,
        shards: int = 2,
        flags: Sequence[str] = (),
        env: dict[str, str] | None = None,
    ) -> None:
        self.memory_limit, self.peak = memory_mib * MIB, 0
        self.wires: list[Wire] = []
        self.server = Server(folder, shards=shards, flags=("--memory-limit", f"{memory_mib}MiB", *flags), env=env)
        self.start()

    def start(self) -> None:
        self.params = pika.URLParameters(self.server.start().url)
        self.pid = self.server.process.pid
        threading.Thread(target=self._enforce_cap, args=[self.server.process], daemon=True).start()
        self.control = self.wire()

    def crash_and_restart(self) -> None:
        self.check_memory()
        self.kill()
        self.disconnect(self.wires)
        self.start()

    def kill(self) -> None:
        self.server.kill()

    def close(self) -> None:
        self.kill()
        self.disconnect(self.wires)
        assert self.peak <= self.memory_limit, "the broker went over its memory limit"

    def _enforce_cap(self, process: object) -> None:
        with contextlib.suppress(OSError, StopIteration):
            while process.returncode is None:
                self.peak = max(self.peak, self.memory("VmHWM", process.pid))
                if self.peak > self.memory_limit:
                    process.kill()
                time.sleep(0.02)

    def memory(self, field: str = "VmRSS", pid: int = 0) -> int:
        lines = Path(f"/proc/{pid or self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def check_memory(self) -> None:
        """The kernel keeps the peak, so none is missed between two looks."""
        self.server.check_alive()
        self.peak = max(self.peak, self.memory("VmHWM"))
        assert self.peak <= self.memory_limit

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def cpu_seconds(self) -> float:
        # The clock that clock_getcpuclockid(3) gives.
        return time.clock_gettime(~self.pid << 3 | 2)

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def folder(self) -> Path:
        """As the broker sees it, which may be in a mount namespace of its own."""
        return Path(f"/proc/{self.pid}/root{self.server.data_dir}")

    def disk(self, pattern: str = "*/*") -> int:
        """By default, of the journals and segments. A file with several names counts once."""
        sizes = {}
        for path in self.folder().glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                sizes[status.st_ino] = status.st_size
        return sum(sizes.values())

    def wire(self, **options: object) -> Wire:
        self.wires.append(Wire(self.params, **options))
        return self.wires[-1]

    def crowd(self, count: int) -> list[Wire]:
        """Open connections, which all connected and sent their handshakes before any read an answer."""
        wires = [self.wire(handshake=False) for _ in range(count)]
        for wire in wires:
            wire.outgoing += PROTOCOL_HEADER
            wire.start_ok()
            wire.send(spec.Connection.TuneOk(2047, wire.frame_max, 0), channel=0)
            wire.send(spec.Connection.Open("/"), channel=0)
            wire.send(spec.Channel.Open())
            wire.flush()
        for wire in wires:
            for answer in spec.Connection.Start, spec.Connection.Tune, spec.Connection.OpenOk, spec.Channel.OpenOk:
                wire.expect(answer)
        return wires

    def disconnect(self, wires: Iterable[Wire]) -> None:
        for wire in wires:
            wire.sock.close()

    def queue(self, name: str, arguments: dict[str, object] | None = None, bind: str = "", key: str = "") -> str:
        self.control.call(spec.Queue.Declare(queue=name, durable=True, arguments=arguments), spec.Queue.DeclareOk)
        if bind:
            self.control.call(spec.Queue.Bind(queue=name, exchange=bind, routing_key=key), spec.Queue.BindOk)
        return name

    def delete(self, *queues: str) -> None:
        for queue in queues:
            self.control.call(spec.Queue.Delete(queue=queue), spec.Queue.DeleteOk)

    def ready(self, queue: str) -> int:
        counts = self.control.call(spec.Queue.Declare(queue=queue, passive=True), spec.Queue.DeclareOk)
        return counts.method.message_count

    def drain(self, queue: str) -> list[int]:
        """Takes all that is ready; gives the messages' numbers."""
        sink = Sink(self.wire(), [queue], self.ready(queue))
        if sink.count:
            pump(sink)
        sink.wire.close()
        return sink.numbers

    def expect_empty_disk(self) -> None:
        until(lambda: self.disk("s*/*") < LEFT_IN_SEGMENTS_MAX and self.disk() < LEFT_ON_DISK_MAX, PATIENCE_S)

    def count_log_lines(self) -> int:
        """Leaves out the first audit lines about the creation of each queue and binding, but no repetition."""
        lines = list(self.server.lines)
        changes = [json.loads(line) for line in lines if OWN_TOPOLOGY.search(line)]
        return len(lines) - len({(it["event"], it["vhost"], it.get("name") or it["details"]) for it in changes})

    @contextlib.contextmanager
    def overload(self, restarts: bool = True) -> Iterator["Bystander"]:
        """Around a case. Afterwards the broker must take a new client, and hold all that it confirmed to the
        bystander, also after a crash."""
        bystander = Bystander(self)
        with ThreadPoolExecutor() as threads:
            working = threads.submit(bystander.work)
            try:
                yield bystander
                bystander.await_round()
            finally:
                bystander.is_wanted = False
            working.result()
        self.wire().barrier()
        log_lines = self.count_log_lines()
        if restarts:
            self.crash_and_restart()
        assert self.drain(bystander.record) == list(range(bystander.rounds))
        self.check_memory()
        print(
            f"\npeak {self.peak / MIB:.0f} of {self.memory_limit // MIB} MiB, "
            f"bystander's longest round {bystander.longest_s:.2f} s, {log_lines} log lines"
        )
        assert bystander.longest_s < SERVICE_S
        assert log_lines < LOG_LINES_MAX


class ClusterRig(Rig):
    """Clients use the first of three nodes. The cap is on each, and the peak is that of the worst."""

    def __init__(self, folder: Path, memory_mib: int = 256) -> None:
        self.memory_limit, self.peak = memory_mib * MIB, 0
        self.wires: list[Wire] = []
        self.cluster = Cluster(folder, flags=("--memory-limit", f"{memory_mib}MiB"), shards=(2,))
        self.server = self.cluster[1]
        self.start()

    def start(self) -> None:
        for node in self.cluster.start():
            threading.Thread(target=self._enforce_cap, args=[node.process], daemon=True).start()
        self.params, self.pid = pika.URLParameters(self.server.url), self.server.process.pid
        self.control = self.wire()

    def kill(self) -> None:
        for node in self.cluster:
            node.kill()

    def close(self) -> None:
        with contextlib.ExitStack() as steps:
            steps.callback(self.cluster.finish)
            super().close()

    def check_memory(self) -> None:
        self.cluster.check_alive()
        self.peak = max(self.peak, *(self.memory("VmHWM", node.process.pid) for node in self.cluster))
        assert self.peak <= self.memory_limit


class Bystander:
    """A well-behaved client. Each round, it has a message stored and confirmed, and one delivered by each shard."""

    def __init__(self, rig: Rig) -> None:
        self.record, self.wire = rig.queue("record"), rig.wire()
        self.echoes = [rig.queue(f"echo-{number}") for number in range(8)]
        self.wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        self.wire.open_channel(2)
        for queue in self.echoes:
            self.wire.consume(queue, channel=2)
        self.rounds, self.longest_s, self.excused_until, self.is_wanted = 0, 0.0, 0.0, True

    def work(self) -> None:
        while self.is_wanted:
            start = time.monotonic()
            self.wire.publish("", self.record, NUMBER.pack(self.rounds), delivery_mode=PERSISTENT)
            self.wire.expect(spec.Basic.Ack)
            for queue in self.echoes:
                self.wire.publish("", queue, b"echo", channel=2)
            for delivery in self.wire.deliveries(len(self.echoes)):
                self.wire.ack(delivery)
            self.longest_s = max(self.longest_s, time.monotonic() - max(start, self.excused_until))
            self.rounds += 1
            time.sleep(0.05)

    def await_round(self) -> None:
        rounds = self.rounds
        until(lambda: self.rounds > rounds + 1, PATIENCE_S)

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """For a time in which no broker could confirm a message."""
        self.excused_until = float("inf")
        yield
        self.excused_until = time.monotonic()
