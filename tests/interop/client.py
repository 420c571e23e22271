"""The object behind the `broker` fixture: a case's connections, queues and exchanges."""

import contextlib
import uuid

import pika
import pytest
from pika import spec

from waiting import until
from wire import Wire

SPREAD = 16  # enough differently named queues to land on every shard


def numbered(count):
    return [b"%d" % n for n in range(count)]


class Broker:
    """Opens connections, makes uniquely named objects and removes them afterwards."""

    def __init__(self, url, server=None):
        self.server = server  # None when the broker is not a process of this run
        self.log_start = len(server.log) if server else 0  # an earlier case may have had the same client port
        self.prefix = f"case.{uuid.uuid4().hex[:12]}"
        self.names = {"queue": [], "exchange": []}
        self.attach(url)

    def attach(self, url):
        self.params = pika.URLParameters(url)
        self.connections, self.wires = [], []
        self.ch = self.connect().channel()
        self.ch.confirm_delivery()

    def connect(self):
        self.connections.append(pika.BlockingConnection(self.params))
        return self.connections[-1]

    def channel(self):
        return self.connections[0].channel()

    def wire(self, **options):
        self.wires.append(Wire(self.params, **options))
        return self.wires[-1]

    def name(self, kind="queue", length=0):
        self.names[kind].append(f"{self.prefix}.{kind[0]}{len(self.names[kind])}".ljust(length, "_"))
        return self.names[kind][-1]

    def queue(self, arguments=None, bind=None, key="", name=None):
        name = name or self.name()
        self.ch.queue_declare(name, durable=True, arguments=arguments)
        if bind:
            self.ch.queue_bind(name, bind, key)
        return name

    def queues(self, **options):
        return [self.queue(**options) for _ in range(SPREAD)]

    def exchange(self, kind, name=None, **options):
        name = name or self.name("exchange")
        self.ch.exchange_declare(name, kind, **options)
        return name

    def publish(self, exchange, key, body, mandatory=False, **properties):
        """Publishes and waits for the confirm."""
        self.ch.basic_publish(exchange, key, body, pika.BasicProperties(**properties), mandatory)

    def fill(self, queues, count):
        """Puts the bodies b"0", b"1", ... into each queue and waits for the confirms."""
        wire = self.wire()
        wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
        for n in range(count):
            for queue in queues:
                wire.publish("", queue, b"%d" % n)
        assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(count * len(queues)))
        wire.close()

    def get(self, queue, auto_ack=True):
        """Waits for one message; gives (method, properties, body)."""
        return self.until(lambda: (got := self.ch.basic_get(queue, auto_ack))[0] and got)

    def messages(self, queue):
        """Takes everything that is ready now."""
        return list(iter(lambda: self.ch.basic_get(queue, auto_ack=True), (None, None, None)))

    def bodies(self, queue):
        return [body for _, _, body in self.messages(queue)]

    def ready(self, queue):
        return self.ch.queue_declare(queue, passive=True).method.message_count

    def consumers(self, queue):
        return self.ch.queue_declare(queue, passive=True).method.consumer_count

    def exists(self, name):
        channel = self.channel()
        declare = channel.queue_declare if name in self.names["queue"] else channel.exchange_declare
        try:
            declare(name, passive=True)
        except pika.exceptions.ChannelClosedByBroker as error:
            assert error.reply_code == 404
            return False
        channel.close()
        return True

    @contextlib.contextmanager
    def channel_error(self, code):
        """Gives a new channel, which the broker must close with this reply code."""
        with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
            yield self.channel()
        assert caught.value.reply_code == code

    def expect_logged_close(self, wire):
        """Checks that the log names this peer and a cause, where there is a log to read."""
        if self.server:
            line = self.server.wait_for_log(self.log_start, message="closing connection", peer=wire.address)
            assert line["level"] == "WARN"
            assert line["cause"]

    until = staticmethod(until)

    def disconnect(self):
        for wire in self.wires:
            wire.sock.close()
        for connection in self.connections:
            with contextlib.suppress(pika.exceptions.AMQPError):
                if connection.is_open:
                    connection.close()

    def clean_up(self):
        self.disconnect()
        with pika.BlockingConnection(self.params) as connection:
            channel = connection.channel()
            for kind, names in self.names.items():
                for name in names:
                    try:
                        getattr(channel, f"{kind}_delete")(name)
                    except pika.exceptions.ChannelClosedByBroker:
                        channel = connection.channel()
