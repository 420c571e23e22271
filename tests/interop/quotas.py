"""Publishers that press against a quota, and what the API says of it."""

import contextlib
import socket
import threading

from pika import spec

from wire import CAPABILITIES, Wire

BODY = bytes(1000)


def set_quota(api, name, value):
    api.put(f"vhost-limits/{{v}}/{name}", {"value": value})


def status_of(api, holder, limit):
    (status,) = (it for it in api.get("limits") if (it["name"], it["limit"]) == (holder, limit))
    return status


def listening_wire(broker, heartbeat=0):
    """A connection that asks to be told when it is blocked."""
    wire = broker.wire(handshake=False)
    wire.log_in(capabilities=(*CAPABILITIES, "connection.blocked"))
    wire.send(spec.Connection.TuneOk(2047, wire.frame_max, heartbeat), channel=0)
    wire.call(spec.Connection.Open(broker.params.virtual_host), spec.Connection.OpenOk, channel=0)
    wire.open_channel(1)
    return wire


def confirming(wire, channel=1):
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk, channel=channel)
    return wire


def send_many(wire, queue, count, body=BODY, channel=1):
    for _ in range(count):
        wire.publish("", queue, body, channel)
    wire.flush()


def await_confirms(wire, count):
    """Fails on a nack. Gives the other methods that came meanwhile."""
    others = [event.method for event, _ in wire.confirms(count) if not event.is_a(spec.Basic.Ack)]
    assert not any(isinstance(method, spec.Basic.Nack) for method in others)
    return others


@contextlib.contextmanager
def flooding(wire: Wire, queue, count=20_000):
    """Sends more than the broker holds for a connection, from a thread, and ends the connection after the block."""
    wire.publish("", queue, BODY)
    frames = wire.take_outgoing() * count
    sock = wire.sock.dup()
    sock.settimeout(120)

    def send():
        with sock, contextlib.suppress(OSError):
            sock.sendall(frames)

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            wire.sock.shutdown(socket.SHUT_RDWR)
        thread.join()
