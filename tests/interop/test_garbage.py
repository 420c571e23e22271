"""Seeded mutations of a valid session: whatever a client sends, the broker lives on."""

import contextlib
import os
import random
import socket
import struct

import pytest
from pika import spec

from wire import PROTOCOL_HEADER, Wire

pytestmark = pytest.mark.one_shard_too

SEED = int(os.environ.get("MUTATION_SEED", 1))
ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 400))
EXTREMES = b"\x00", b"\xff", b"\xce", b"\x00\x00\x00\x00", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff"


def handshake(wire):
    wire.start_ok()
    wire.send(spec.Connection.TuneOk(2047, 131072, 0), channel=0)
    wire.send(spec.Connection.Open("/"), channel=0)
    wire.send(spec.Channel.Open())
    return wire.take_outgoing()


def work(wire):
    table = {"x-match": "any", "n": 1, "nested": {"list": [1, "two", None]}}
    wire.send(spec.Queue.Declare(queue="q", arguments=table))
    for kind in "topic", "headers":
        wire.send(spec.Exchange.Declare(exchange=kind, type=kind))
        wire.send(spec.Queue.Bind(queue="q", exchange=kind, routing_key="a.#.*", arguments=table))
    wire.send(spec.Confirm.Select())
    wire.send(spec.Basic.Qos(prefetch_count=2, global_qos=True))
    for kind in "topic", "headers", "":
        wire.publish(kind, "a.b.c", b"body", mandatory=True, headers=table, delivery_mode=2, user_id="guest")
    wire.send(spec.Basic.Get(queue="q"))
    wire.send(spec.Basic.Consume(queue="q", consumer_tag="c", arguments=table))
    wire.send(spec.Basic.Nack(1, requeue=True))
    wire.send(spec.Basic.Recover(requeue=True))
    wire.send(spec.Basic.Ack(0, multiple=True))
    wire.send(spec.Basic.Cancel("c"))
    wire.send(spec.Queue.Unbind(queue="q", exchange="topic", routing_key="a.#.*", arguments=table))
    wire.send(spec.Queue.Purge(queue="q"))
    wire.send(spec.Queue.Delete(queue="q"))
    wire.send(spec.Exchange.Delete(exchange="topic"))
    wire.send(spec.Channel.Close(200, "", 0, 0))
    wire.send(spec.Connection.Close(200, "", 0, 0), channel=0)
    return wire.take_outgoing()


def split_frames(data):
    frames = []
    while data:
        end = struct.unpack_from(">I", data, 3)[0] + 8
        frames.append(data[:end])
        data = data[end:]
    return frames


def overwrite(rng, data):
    at, patch = rng.randrange(len(data) + 1), rng.choice([*EXTREMES, rng.randbytes(1), rng.randbytes(8)])
    return data[:at] + patch + data[at + len(patch) :]


def mutate(rng, frames):
    """Most changes keep the framing whole, so that they reach the code behind the frame parser."""
    frames = list(frames)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(frames))
        victim = frames[at]
        match rng.choice(["payload"] * 4 + ["shorten", "drop", "repeat", "move", "anywhere"]):
            case "payload":
                frames[at] = with_payload(victim, overwrite(rng, victim[7:-1]))
            case "shorten":
                frames[at] = with_payload(victim, victim[7 : rng.randrange(7, len(victim))])
            case "drop":
                del frames[at]
            case "repeat":
                frames.insert(rng.randrange(len(frames)), victim)
            case "move":
                frames.insert(rng.randrange(len(frames)), frames.pop(at))
            case "anywhere":
                frames[at] = overwrite(rng, victim)
    return b"".join(frames)


def with_payload(frame, payload):
    return frame[:3] + struct.pack(">I", len(payload)) + payload + b"\xce"


@pytest.mark.time_limit(30 + ROUNDS // 10)
def test_broker_survives_mutated_sessions(own_broker):
    rng, recorder, queue = random.Random(SEED), own_broker.wire(), own_broker.queue()
    own_broker.fill([queue], 1)
    frames = split_frames(handshake(recorder) + work(recorder))
    for _ in range(ROUNDS):
        wire = Wire(own_broker.params, handshake=False)
        with wire.sock, contextlib.suppress(ConnectionError):
            wire.sock.sendall(PROTOCOL_HEADER + mutate(rng, frames))
            wait_for_answers(wire)
        own_broker.server.check_alive()
    assert recorder.get(queue).body == b"0"
    for queue in own_broker.queues():
        own_broker.publish("", queue, b"m")


def wait_for_answers(wire):
    """Lets the broker work through the session, and then shows that it lets go of the socket."""
    wire.sock.settimeout(0.003)
    with contextlib.suppress(TimeoutError):
        while wire.sock.recv(1 << 16):
            pass
    with contextlib.suppress(OSError):  # the broker may have reset the connection already
        wire.sock.shutdown(socket.SHUT_WR)
    wire.read_to_end()
