"""Stands in for a node of the first release on its link to a real one: protocol version 1, without TLS."""

import hmac
import os
import socket
import struct

from cluster import BASE_PORT, SECRET, SETTLE_S

MAGIC = b"shardmq-peer"
GREETING_SIZE = len(MAGIC) + 4 + 32
CONTROLLER = 0xFFFF  # the port of the catalog's group; a shard's is its number
PROPOSE, APPEND, APPEND_RESPONSE, SNAPSHOT = 0, 1, 2, 5  # kinds of Raft messages
UNDECODABLE = b"\xff\x7f"  # a variant that no enum has


def greeting(lowest, highest):
    return MAGIC + struct.pack("<HH", lowest, highest) + os.urandom(32)


def read_exactly(connection, size):
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        if not more:
            raise ConnectionResetError("the node has closed the connection")
        data += more
    return data


def encode(*values):
    """Gives numbers and byte strings as `postcard` has them."""
    out = bytearray()
    for value in values:
        number = len(value) if isinstance(value, bytes) else value
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
        out += value if isinstance(value, bytes) else b""
    return bytes(out)


def numbers_in(data):
    """Reads all of it as `postcard` numbers."""
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0


class OldPeer:
    """Calls node `called` as node `id`, which must be the higher, with an empty folder."""

    def __init__(self, cluster, id, called):
        self.socket = socket.create_connection((cluster.host, BASE_PORT + called), timeout=SETTLE_S)
        self.replica = 1 << 8 | id
        own = greeting(1, 1)
        self.socket.sendall(own)
        transcript = own + read_exactly(self.socket, GREETING_SIZE) + bytes(32)
        self.socket.sendall(hmac.digest(SECRET.encode(), b"caller" + transcript, "sha256"))
        assert read_exactly(self.socket, 32) == hmac.digest(SECRET.encode(), b"called" + transcript, "sha256")
        self._say(encode(self.replica, 1, 1, 0, 0, called))
        hello = read_exactly(self.socket, *struct.unpack("<H", read_exactly(self.socket, 2)))
        self.other_replica = next(numbers_in(hello))
        self._say(encode(0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def _say(self, data):
        self.socket.sendall(struct.pack("<H", len(data)) + data)

    def send(self, port, packet):
        self.socket.sendall(struct.pack("<IH", len(packet), port) + packet)

    def packets(self):
        """Gives each with its port, until the link is closed."""
        try:
            while True:
                size, port = struct.unpack("<IH", read_exactly(self.socket, 6))
                yield port, read_exactly(self.socket, size)
        except ConnectionError:
            return

    def raft_message(self, kind, term=0, log_term=0, index=0, commit=0, entry=None, snapshot=None):
        """`entry` and `snapshot` are their data."""
        head = encode(kind, self.replica, self.other_replica, term, log_term, index, commit, 0, 0, False, b"")
        entries = encode(0) if entry is None else encode(1, index + 1, term, entry, b"")
        base = encode(0) if snapshot is None else encode(1, index, term, 1, self.other_replica, 0, snapshot)
        return head + entries + base

    def commit(self, port, prefix, entry):
        """Takes the lead of a group, and commits an entry. `prefix` is what a note has before its Raft message."""
        term = 1000
        self.send(port, prefix + self.raft_message(APPEND, term, log_term=term, index=1 << 40))
        response = prefix + encode(APPEND_RESPONSE, self.other_replica, self.replica, term)
        packet = next(packet for to, packet in self.packets() if to == port and response in packet)
        last_term, _, _, _, last, *_ = numbers_in(packet.partition(response)[2])
        self.send(port, prefix + self.raft_message(APPEND, term, last_term, last, commit=last + 1, entry=entry))
