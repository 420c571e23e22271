"""A frame-level AMQP client, for cases that need exact control over what is sent and in which order."""

import contextlib
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass

from pika import spec

from waiting import HANG_UP_S, QUIET_S, WAIT_S

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
CAPABILITIES = ("authentication_failure_close", "basic.nack", "consumer_cancel_notify", "publisher_confirms")
REPLY_NAMES = {
    320: "CONNECTION_FORCED",
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
    501: "FRAME_ERROR",
    502: "SYNTAX_ERROR",
    503: "COMMAND_INVALID",
    504: "CHANNEL_ERROR",
    505: "UNEXPECTED_FRAME",
    530: "NOT_ALLOWED",
    540: "NOT_IMPLEMENTED",
    541: "INTERNAL_ERROR",
}


def check_reply(close, code, words):
    """Clients match on the code, on its name at the start of the text, and on a few words after that.

    `code` is a number, or a list of those that will do.
    """
    assert close.reply_code in (code if isinstance(code, list) else [code]), close.reply_text
    assert close.reply_text.startswith(REPLY_NAMES[close.reply_code])
    for word in words:
        assert word in close.reply_text


def join_address(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass
class Event:
    """One method from the broker, with its content if it has any."""

    channel: int
    method: object
    properties: object = None
    body: bytes = None
    raw_properties: bytes = None

    def is_a(self, kind):
        return isinstance(self.method, kind)


class Wire:
    """A connection that pipelines frames and shows the exact order of the answers.

    `send` and `publish` only buffer. The buffer goes out in one write on `flush` or on the
    next read, so the broker sees the frames back to back.
    """

    def __init__(self, params, frame_max=131072, heartbeat=0, channel_max=None, handshake=True):
        """Logs in and opens channel 1; without `handshake`, only connects the socket."""
        self.params = params
        self.sock = socket.create_connection((params.host, params.port), WAIT_S)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = join_address(*self.sock.getsockname()[:2])
        self.frame_max = frame_max
        self.heartbeats = 0
        self.outgoing = bytearray()
        self.incoming = bytearray()
        self.partial = {}
        self.events = deque()
        if handshake:
            tune = self.log_in()
            self.frame_max = min(frame_max, tune.frame_max or frame_max)
            self.send(spec.Connection.TuneOk(channel_max or tune.channel_max, self.frame_max, heartbeat), channel=0)
            self.call(spec.Connection.Open(params.virtual_host), spec.Connection.OpenOk, channel=0)
            self.open_channel(1)

    def greet(self):
        """Sends the protocol header; gives the broker's `connection.start`."""
        self.outgoing += PROTOCOL_HEADER
        return self.expect(spec.Connection.Start).method

    def start_ok(self, mechanism="PLAIN", response=None, capabilities=CAPABILITIES):
        login = self.params.credentials
        if response is None:
            response = f"\0{login.username}\0{login.password}"
        properties = {"capabilities": dict.fromkeys(capabilities, True)}
        self.send(spec.Connection.StartOk(properties, mechanism, response, "en_US"), channel=0)

    def log_in(self, **options):
        """Greets and authenticates; gives the broker's `connection.tune`."""
        self.greet()
        self.start_ok(**options)
        return self.expect(spec.Connection.Tune).method

    def tune_and_open(self):
        """Ends a handshake begun with `log_in`, and opens channel 1."""
        self.send(spec.Connection.TuneOk(2047, self.frame_max, 0), channel=0)
        self.call(spec.Connection.Open(self.params.virtual_host), spec.Connection.OpenOk, channel=0)
        self.open_channel(1)

    @staticmethod
    def table(fields):
        """Encodes {name: type octet + value octets}, for exact control over field types."""
        data = b"".join(bytes([len(name)]) + name.encode() + value for name, value in fields.items())
        return struct.pack(">I", len(data)) + data

    def frame(self, kind, channel, payload):
        self.outgoing += struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"

    def send(self, method, channel=1, raw_arguments=None):
        payload = struct.pack(">I", method.INDEX) + b"".join(method.encode())
        if raw_arguments is not None:  # replaces the empty table that ends the method
            payload = payload[:-4] + self.table(raw_arguments)
        self.frame(METHOD, channel, payload)

    def header(self, body_size, channel=1, raw_properties=b"\x00\x00"):
        self.frame(HEADER, channel, struct.pack(">HHQ", 60, 0, body_size) + raw_properties)

    def publish(self, exchange, key, body, channel=1, mandatory=False, raw_headers=None, **properties):
        self.send(spec.Basic.Publish(exchange=exchange, routing_key=key, mandatory=mandatory), channel)
        if raw_headers is None:
            encoded = b"".join(spec.BasicProperties(**properties).encode())
        else:
            encoded = b"\x20\x00" + self.table(raw_headers)
        self.header(len(body), channel, encoded)
        step = self.frame_max - 8
        for start in range(0, len(body), step):
            self.frame(BODY, channel, body[start : start + step])

    def take_outgoing(self):
        """Gives the buffered bytes instead of sending them."""
        data, self.outgoing = bytes(self.outgoing), bytearray()
        return data

    def flush(self):
        if self.outgoing:
            self.sock.settimeout(WAIT_S)
            self.sock.sendall(self.outgoing)
            self.outgoing.clear()

    def poll(self, seconds):
        """The next event, or None if there is none in time."""
        self.flush()
        deadline = time.monotonic() + seconds
        while not self.events:
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            self.sock.settimeout(left)
            try:
                data = self.sock.recv(1 << 18)
            except TimeoutError:
                return None
            if not data:
                raise ConnectionError("the broker closed the socket")
            self.incoming += data
            self._split_frames()
        return self.events.popleft()

    def _split_frames(self):
        while len(self.incoming) >= 7:
            kind, channel, size = struct.unpack_from(">BHI", self.incoming)
            assert size + 8 <= self.frame_max, "frame larger than the agreed frame_max"
            if len(self.incoming) < size + 8:
                return
            assert self.incoming[size + 7] == 0xCE, "bad frame end"
            payload = bytes(self.incoming[7 : size + 7])
            del self.incoming[: size + 8]
            self._assemble(kind, channel, payload)

    def _assemble(self, kind, channel, payload):
        if kind == HEARTBEAT:
            self.heartbeats += 1
            return
        if kind == METHOD:
            assert channel not in self.partial, "method in the middle of a message"
            method = spec.methods[struct.unpack_from(">I", payload)[0]]()
            method.decode(payload, 4)
            event, size = Event(channel, method), None
            if not spec.has_content(method.INDEX):
                self.events.append(event)
                return
        else:
            assert channel in self.partial, "content frame outside a message"
            event, size = self.partial.pop(channel)
            assert kind == (HEADER if size is None else BODY), "content frames out of order"
            if kind == HEADER:
                size = struct.unpack_from(">Q", payload, 4)[0]
                event.raw_properties, event.body = payload[12:], bytearray()
                event.properties = spec.BasicProperties()
                event.properties.decode(event.raw_properties)
            else:
                event.body += payload
                assert len(event.body) <= size, "body longer than announced"
        if size is not None and len(event.body) == size:
            event.body = bytes(event.body)
            self.events.append(event)
        else:
            self.partial[channel] = event, size

    def next(self):
        event = self.poll(WAIT_S)
        assert event, "the broker sent nothing"
        return event

    def expect(self, kind):
        event = self.next()
        assert event.is_a(kind), f"wanted {kind.NAME}, got {event.method}"
        return event

    def expect_silence(self, seconds=QUIET_S):
        event = self.poll(seconds)
        assert event is None, f"wanted nothing, got {event.method}"

    def expect_channel_error(self, code, *words, channel=1):
        """Checks the broker's `channel.close`, then shows that the connection lives on by opening the channel anew."""
        event = self.expect(spec.Channel.Close)
        assert event.channel == channel
        check_reply(event.method, code, words)
        self.send(spec.Channel.CloseOk(), channel)
        self.open_channel(channel)
        return event.method

    def expect_connection_error(self, code, *words):
        """Checks the broker's `connection.close`, and answers it."""
        event = self.expect(spec.Connection.Close)
        assert event.channel == 0
        check_reply(event.method, code, words)
        with contextlib.suppress(ConnectionError):  # after a framing error the broker need not wait for it
            self.send(spec.Connection.CloseOk(), channel=0)
            self.flush()
        return event.method

    def expect_refusal(self):
        """Waits for the end of the connection, which may be announced with an error or be silent."""
        with contextlib.suppress(ConnectionError):
            event = self.poll(HANG_UP_S)
            assert event, "the broker kept the connection open"
            assert event.is_a(spec.Connection.Close), f"wanted a refusal, got {event.method}"
            self.send(spec.Connection.CloseOk(), channel=0)
            assert self.expect_hang_up() == []

    def read_to_end(self, seconds=HANG_UP_S):
        """Waits for the broker to close the socket; gives the bytes that came first."""
        data, deadline = bytearray(), time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):
            self.flush()
            while True:
                self.sock.settimeout(max(deadline - time.monotonic(), 0.001))
                try:
                    chunk = self.sock.recv(1 << 18)
                except TimeoutError:
                    raise AssertionError("the broker kept the socket open") from None
                if not chunk:
                    break
                data += chunk
        return bytes(data)

    def expect_hang_up(self, seconds=HANG_UP_S):
        """Waits for the broker to close the socket; gives the events that came first."""
        self.incoming += self.read_to_end(seconds)
        self._split_frames()
        return [self.events.popleft() for _ in range(len(self.events))]

    def call(self, method, answer, **options):
        self.send(method, **options)
        return self.expect(answer)

    def open_channel(self, channel):
        self.call(spec.Channel.Open(), spec.Channel.OpenOk, channel=channel)

    def close_channel(self, channel=1):
        self.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk, channel=channel)

    def qos(self, count, channel=1, global_qos=False):
        self.call(spec.Basic.Qos(prefetch_count=count, global_qos=global_qos), spec.Basic.QosOk, channel=channel)

    def consume(self, queue, tag=None, channel=1, **options):
        """Starts a consumer, by default tagged with the queue's name, while no deliveries flow."""
        method = spec.Basic.Consume(queue=queue, consumer_tag=tag or queue, **options)
        self.call(method, spec.Basic.ConsumeOk, channel=channel)

    def get(self, queue, channel=1, no_ack=False):
        return self.call(spec.Basic.Get(queue=queue, no_ack=no_ack), spec.Basic.GetOk, channel=channel)

    def ack(self, event):
        self.send(spec.Basic.Ack(event.method.delivery_tag), event.channel)

    def deliveries(self, count):
        return [self.expect(spec.Basic.Deliver) for _ in range(count)]

    def barrier(self, channel=1):
        """A round trip that shows the channel is open and has taken in all earlier frames."""
        probe = spec.Exchange.Declare(exchange="amq.direct", passive=True)
        self.call(probe, spec.Exchange.DeclareOk, channel=channel)

    def confirms(self, count):
        """Reads until publishes 1..count are settled, each once; yields (event, numbers settled)."""
        waiting = set(range(1, count + 1))
        while waiting:
            event, settled = self.next(), set()
            if event.is_a((spec.Basic.Ack, spec.Basic.Nack)):
                tag = event.method.delivery_tag
                assert tag in waiting, f"confirm {tag} is repeated or unknown"
                settled = {n for n in waiting if n <= tag} if event.method.multiple else {tag}
                waiting -= settled
            yield event, settled

    def close(self):
        self.send(spec.Connection.Close(200, "", 0, 0), channel=0)
        while not self.next().is_a(spec.Connection.CloseOk):
            pass
        self.sock.close()
