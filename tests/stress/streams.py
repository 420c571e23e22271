"""Bulk traffic on many connections from one thread. Each body starts with its number."""

import selectors
import struct
import time
from collections.abc import Callable, Iterable

from pika import spec

from wire import BODY, HEADER, METHOD, Wire

PATIENCE_S = 60  # longest time without any progress
BURST_SIZE = 256 << 10
NUMBER = struct.Struct(">Q")
FRAME_START = struct.Struct(">BHI")


class Stream:
    """Takes over channel 1 of a connection that has nothing unread."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self.unread, self.unsent = wire, bytearray(), memoryview(b"")

    def is_done(self) -> bool:
        raise NotImplementedError

    def more_to_send(self) -> bytes:
        return self.wire.take_outgoing()

    def take(self, kind: int, start: int, size: int) -> None:
        """A frame's payload is at `start` in `unread`."""
        if kind == METHOD:
            method = spec.methods[struct.unpack_from(">I", self.unread, start)[0]]()
            raise AssertionError(f"unexpected {method.decode(bytes(self.unread[start : start + size]), 4)}")

    def read(self) -> None:
        received = self.wire.sock.recv(1 << 20)
        assert received, "the broker hung up"
        self.unread += received
        at, end = 0, len(self.unread)
        while end - at >= 8:
            kind, _, size = FRAME_START.unpack_from(self.unread, at)
            if end - at < size + 8:
                break
            self.take(kind, at + 7, size)
            at += size + 8
        del self.unread[:at]


class Feed(Stream):
    """Publishes `count` messages without waiting, and counts their confirms."""

    def __init__(self, wire: Wire, exchange: str, key: str, count: int, size: int, **properties: object) -> None:
        super().__init__(wire)
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        wire.publish(exchange, key, b"<number>".ljust(size, b"."), **properties)
        self.head, _, self.tail = wire.take_outgoing().partition(b"<number>")
        self.count, self.sent, self.confirmed = count, 0, 0

    def is_done(self) -> bool:
        return self.confirmed == self.count

    def more_to_send(self) -> bytes:
        numbers = range(self.sent, min(self.count, self.sent + BURST_SIZE // (len(self.head) + len(self.tail)) + 1))
        self.sent = numbers.stop
        return b"".join(self.head + NUMBER.pack(number) + self.tail for number in numbers)

    def take(self, kind: int, start: int, size: int) -> None:
        if kind == METHOD and struct.unpack_from(">I", self.unread, start)[0] == spec.Basic.Ack.INDEX:
            self.confirmed = NUMBER.unpack_from(self.unread, start + 4)[0]
        else:
            super().take(kind, start, size)


class Sink(Stream):
    """Consumes the queues, and notes the number of each message that has come whole."""

    def __init__(self, wire: Wire, queues: Iterable[str], count: float, no_ack: bool = True) -> None:
        super().__init__(wire)
        for queue in queues:
            wire.send(spec.Basic.Consume(queue=queue, no_ack=no_ack, nowait=True))
        self.count, self.missing = count, 0
        self.number: int | None = None
        self.numbers: list[int] = []

    def is_done(self) -> bool:
        return len(self.numbers) >= self.count

    def take(self, kind: int, start: int, size: int) -> None:
        if kind == BODY:
            if self.number is None:
                self.number = NUMBER.unpack_from(self.unread, start)[0]
            self.missing -= size
            if not self.missing:
                self.numbers.append(self.number)
        elif kind == HEADER:
            self.number, self.missing = None, NUMBER.unpack_from(self.unread, start + 4)[0]
        elif kind == METHOD and struct.unpack_from(">I", self.unread, start)[0] != spec.Basic.Deliver.INDEX:
            super().take(kind, start, size)


def pump(*streams: Stream, until: Callable[[], bool] | None = None) -> None:
    """Runs the streams until the condition holds, or else until all are done."""
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            stream.wire.sock.setblocking(False)
            selector.register(stream.wire.sock, selectors.EVENT_READ | selectors.EVENT_WRITE, stream)
        last_event = time.monotonic()
        while not (until() if until else all(stream.is_done() for stream in streams)):
            assert time.monotonic() - last_event < PATIENCE_S, "the broker makes no progress"
            for key, events in selector.select(0.1):
                stream, last_event = key.data, time.monotonic()
                if events & selectors.EVENT_READ:
                    stream.read()
                if events & selectors.EVENT_WRITE:
                    stream.unsent = stream.unsent or memoryview(stream.more_to_send())
                    if stream.unsent:
                        stream.unsent = stream.unsent[stream.wire.sock.send(stream.unsent) :]
                    else:
                        selector.modify(key.fileobj, selectors.EVENT_READ, stream)
