"""The object behind the `new_broker` fixture: a broker that a case restarts, and its data folder."""

import contextlib
import subprocess

from pika import spec

from client import Broker
from server import BINARY, STOP_S

TRANSIENT, PERSISTENT = 1, 2
LITTLE_MEMORY = "--memory-limit", "16MiB"  # a shard then keeps no more than a few MiB of messages
TIDYING_S = 20  # longest wait for work that the broker does when it is idle


def bulky(count, size=32 << 10):
    """Bodies that differ all the way through, and so can be found in a file."""
    return [b"<%06d>" % n * (size // 8) for n in range(count)]


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


class DataFolder:
    def __init__(self, path):
        self.path = path

    def files(self, pattern="**/*"):
        return sorted(path for path in self.path.glob(pattern) if path.is_file())

    def contents(self):
        return {path: path.read_bytes() for path in self.files()}

    def message_bytes(self):
        """The size of the journals and segments, which the broker may be removing meanwhile."""
        total = 0
        for path in self.files("*/*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def find(self, pattern, content):
        """Gives the first file that has `content`, and its offset there."""
        return next((path, at) for path in self.files(pattern) if (at := path.read_bytes().find(content)) >= 0)

    def check(self, *flags):
        """Runs `shardmq check`; gives its exit status and all that it printed."""
        command = [BINARY, "check", *flags, self.path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=STOP_S)
        assert "panicked at" not in result.stderr
        return result.returncode, result.stdout + result.stderr


class StoringBroker(Broker):
    def __init__(self, server):
        super().__init__(server.url, server)
        self.folder = DataFolder(server.data_dir)

    def end(self, ending="stop"):
        """With "kill", the broker dies while its clients are still there."""
        if ending == "kill":
            self.server.kill()
        self.disconnect()
        self.server.finish()

    def start(self, shards=None):
        self.server.shards = shards or self.server.shards
        self.attach(self.server.start().url)

    def restart(self, ending="stop", shards=None):
        self.end(ending)
        self.start(shards)

    def confirming_wire(self):
        """A connection in confirm mode that asks to be told when it is blocked."""
        wire = self.wire(handshake=False)
        wire.log_in(capabilities=["connection.blocked", "publisher_confirms"])
        wire.tune_and_open()
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        return wire

    def store(self, queues, bodies, delivery_mode=PERSISTENT):
        """Puts the bodies into each queue and waits for the confirms."""
        wire = self.confirming_wire()
        for body in bodies:
            for queue in queues:
                wire.publish("", queue, body, delivery_mode=delivery_mode)
            wire.flush()
        assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(len(bodies) * len(queues)))
        wire.close()

    def hold(self, queue, count):
        """Has the first messages delivered and not acknowledged; gives the connection and the deliveries."""
        wire = self.wire()
        return wire, [wire.get(queue) for _ in range(count)]

    def marked(self, queue):
        """Takes everything; gives each body with its redelivered flag."""
        return [(body, method.redelivered) for method, _, body in self.messages(queue)]

    def expect_bodies(self, queue, bodies):
        """Consumes the queue, which must hold exactly these."""
        assert self.ready(queue) == len(bodies)
        wire = self.wire()
        wire.consume(queue, no_ack=True)
        wrong = [n for n, body in enumerate(bodies) if wire.expect(spec.Basic.Deliver).body != body]
        assert wrong == []
        wire.close()
