"""Making and restoring backups, and reading one at a chosen pace."""

import contextlib
import http.client
import itertools
import socket
import struct
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from pika import spec

from client import numbered
from cluster import LOCAL, SETTLE_S
from features import dead_letter_to
from manage import Commands
from management import Api
from storage import PERSISTENT, DataFolder, bulky
from waiting import until

OFFLINE = Commands("http://localhost:1")
HEADER_SIZE, FRAME_SIZE = 28, 12
PROGRESS, MESSAGES, LAST_PASS, STATE, DEFINITIONS, END, FAILED = range(7)  # the kinds of section
LOOP = {"work": "wait1", "wait1": "wait2", "wait2": "work"}  # each queue, and the one that it dead-letters to
NO_ROOM = {"x-max-length": 0, "x-overflow": "reject-publish-dlx", **LOCAL}
BALLAST = bulky(14, 1 << 20)  # more than the buffers between a broker and a reader hold
HOLDING = "holding dead letters and moves"  # the log says this at each last pass


def back_up(server, path):
    return Commands(server.http_url).json("backup", path)


def restore(path, server):
    """Fills the folder of a server that has not been started."""
    OFFLINE("restore", path, "--data-dir", server.data_dir)
    status, output = DataFolder(server.data_dir).check()
    assert status == 0, output
    return server


def frames(content):
    """Splits a backup after its header."""
    offset, found = HEADER_SIZE, []
    while offset < len(content):
        size = FRAME_SIZE + struct.unpack_from("<I", content, offset)[0]
        found.append(content[offset : offset + size])
        offset += size
    return found


def take_all(broker, queue):
    """Gives the deliveries of all that is ready."""
    wire, count = broker.wire(), broker.ready(queue)
    wire.consume(queue, no_ack=True)
    deliveries = wire.deliveries(count)
    wire.close()
    return deliveries


class RetryLoop(threading.Thread):
    """Messages that circle for ever: a client rejects each in the queue `work`, and each expires in two others.
    On the way to the first of those, it passes through each of the queues `full`, which have no room."""

    def __init__(self, brokers, kinds, count, full=()):
        super().__init__(daemon=True)
        self.bodies, self.rejected, self.is_wanted = numbered(count), 0, True
        for broker, kind, (name, following) in zip(brokers, kinds, LOOP.items(), strict=True):
            route = [*full, following] if name == "work" else [following]
            broker.queue({**kind, **dead_letter_to(route[0])}, name=name)
            for number, (refuser, target) in enumerate(itertools.pairwise(route), 1):
                brokers[number % len(brokers)].queue({**NO_ROOM, **dead_letter_to(target)}, name=refuser)
        self.api = Api(brokers[0].server.http_url)
        self.api.put("policies/%2F/retry", {"pattern": "^wait", "definition": {"message-ttl": 5}})
        brokers[0].store(["work"], self.bodies)
        self.wire = brokers[0].wire()
        self.wire.qos(count // 4)
        self.wire.consume("work")

    def run(self):
        while self.is_wanted:
            if delivery := self.wire.poll(0.01):
                self.wire.send(spec.Basic.Reject(delivery.method.delivery_tag, requeue=False))
                self.rejected += 1

    def await_round(self):
        goal = self.rejected + len(self.bodies)
        until(lambda: self.rejected >= goal, SETTLE_S)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.is_wanted = False
        self.join()

    def restored_bodies(self, broker):
        """With no client to reject them, they all end in the first queue."""
        api = Api(broker.server.http_url)
        # A queue has no counts until it has a leader.
        until(lambda: all(api.get(f"queues/%2F/{name}").get("messages") == 0 for name in list(LOOP)[1:]), SETTLE_S)
        until(lambda: broker.ready("work") >= len(self.bodies), SETTLE_S)
        return sorted((delivery.body for delivery in take_all(broker, "work")), key=int)


@contextlib.contextmanager
def publishing_to(broker, queue):
    """Keeps sending persistent messages, and does not ask what becomes of them."""
    wire, is_over = broker.wire(), threading.Event()

    def publish():
        while not is_over.wait(0.0005):
            wire.publish("", queue, b"noise", delivery_mode=PERSISTENT)
            wire.flush()

    with ThreadPoolExecutor() as threads:
        publisher = threads.submit(publish)
        try:
            yield
        finally:
            is_over.set()
        publisher.result()
    wire.close()


class Download:
    """A backup that goes on only as far as the case reads it, plus what the sockets' buffers hold."""

    def __init__(self, server, login="guest:guest"):
        self.server, address = server, urlsplit(server.http_url)
        self.connection = http.client.HTTPConnection(address.netloc)
        self.connection.sock = socket.socket()
        self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        self.connection.sock.connect((address.hostname, address.port))
        self.connection.request("GET", "/api/backup", headers={"Authorization": b"Basic " + b64encode(login.encode())})
        self.response = self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        self.content, self.kinds = bytearray(self.response.read(HEADER_SIZE)), []

    def read_until(self, kind):
        """Gives the payload of the next section of this kind."""
        while True:
            start = self.response.read(FRAME_SIZE)
            payload = self.response.read(struct.unpack_from("<I", start)[0])
            self.content += start + payload
            self.kinds.append(payload[0])
            if payload[0] == kind:
                return payload
            assert payload[0] not in (END, FAILED), payload

    def stall_in_last_pass(self, threads, source, target):
        """Moves the ballast to and fro, so that each pass has more to read than this reader takes. Gives the future
        answer to the last move, which may have to wait for the hold, and the queues of that move."""
        api = Api(self.server.http_url)

        earlier_holds = self.server.output.count(HOLDING)

        def is_holding():
            return self.server.output.count(HOLDING) > earlier_holds

        while True:
            self.read_until(MESSAGES)
            time.sleep(0.3)  # the pace of the reader
            move = threads.submit(api.post, f"queues/%2F/{source}/move", {"to": target})
            until(lambda move=move: move.done() or is_holding(), SETTLE_S)
            if is_holding():
                return move, source, target
            source, target = target, source

    def save(self, path):
        self.read_until(END)
        assert self.response.read() == b""
        path.write_bytes(self.content)
        self.close()
        return path

    def close(self):
        self.connection.close()
