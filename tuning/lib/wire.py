"""Just enough AMQP to time a broker. Frames are encoded beforehand, so the client adds little but its system calls."""

import socket
import struct

from .command import Failure

DURABLE, EXCLUSIVE = 2, 4
HAS_HEADERS = 0x2000
NO_TABLE = bytes(4)
CLOSES = struct.pack(">HH", 10, 50), struct.pack(">HH", 20, 40)
TIMEOUT_S = 60


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def method(channel: int, class_id: int, method_id: int, *fields: bytes | str) -> bytes:
    """A `str` becomes a short string."""
    encoded = (bytes([len(field)]) + field.encode() if isinstance(field, str) else field for field in fields)
    return frame(1, channel, struct.pack(">HH", class_id, method_id) + b"".join(encoded))


def long_string(content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + content


def table(name: str, value: bytes) -> bytes:
    """It has one entry, whose value starts with the letter of its type."""
    return long_string(bytes([len(name)]) + name.encode() + value)


def declare(queue: str, flags: int = 0, channel: int = 1, is_quorum: bool = False) -> bytes:
    arguments = table("x-queue-type", b"S" + long_string(b"quorum")) if is_quorum else NO_TABLE
    return method(channel, 50, 10, bytes(2), queue, bytes([flags]), arguments)


def bind(queue: str, channel: int = 1) -> bytes:
    return method(channel, 50, 20, bytes(2), queue, "amq.direct", queue, b"\0", NO_TABLE)


def delete(queue: str, channel: int = 1) -> bytes:
    return method(channel, 50, 40, bytes(2), queue, b"\0")


def consume_without_acks(queue: str) -> bytes:
    return method(1, 60, 20, bytes(2), queue, "", b"\2", NO_TABLE)


def publish(queue: str, body: bytes, due_ms: int | None = None) -> bytes:
    header = struct.pack(">HHQH", 60, 0, len(body), 0 if due_ms is None else HAS_HEADERS)
    if due_ms is not None:
        header += table("x-deliver-at", struct.pack(">cq", b"l", due_ms))
    return method(1, 60, 40, bytes(2), "", queue, b"\0") + frame(2, 1, header) + frame(3, 1, body)


class Connection:
    """Logged in as guest, without heartbeats, and with channels open from number 1."""

    def __init__(self, address: str, channels: int = 1, vhost: str = "/") -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = bytearray()
        login = b"\0guest\0guest"
        self.call(b"AMQP\0\0\x09\x01")
        self.call(method(0, 10, 11, NO_TABLE, "PLAIN", long_string(login), "en_US"))
        self.call(method(0, 10, 31, struct.pack(">HIH", channels, 131_072, 0)) + method(0, 10, 40, vhost, "", b"\0"))
        self.call(b"".join(method(channel, 20, 10, "") for channel in range(1, channels + 1)), channels)

    def call(self, frames: bytes, answers: int = 1) -> None:
        """Sends the frames, and waits for that many in return."""
        self.socket.sendall(frames)
        self.receive(answers)

    def receive(self, frames: int) -> None:
        for _ in range(frames):
            while len(self.unread) < (size := 8 + int.from_bytes(self.unread[3:7], "big")):
                if not (received := self.socket.recv(65_536)):
                    raise Failure("the broker hung up")
                self.unread += received
            if self.unread[0] == 1 and self.unread.startswith(CLOSES, 7):
                raise Failure(f"the broker refused: {self.unread[14 : size - 5].decode(errors='replace')}")
            del self.unread[:size]
