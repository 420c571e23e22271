"""The `serve` command: flags, the ready line, refusals to start, and shutdown."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pika
import pytest
from pika import spec

from client import Broker
from waiting import until
from wire import Wire

pytestmark = pytest.mark.one_shard_too

USABLE_CPUS = sorted(os.sched_getaffinity(0))


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def connect(url):
    return Wire(pika.URLParameters(url))


def pinned_cpus(server):
    """The CPUs to which some thread of the process is confined."""
    pinned = set()
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # the thread has just ended
            if len(cpus := os.sched_getaffinity(int(thread.name))) == 1:
                pinned |= cpus
    return pinned


def test_ready_is_logged_once_and_every_line_is_json(own_broker, shards):
    server = own_broker.server
    server.stop()
    assert [entry["shards"] for entry in server.log if entry["message"] == "ready"] == [shards]
    assert len(server.log) == len(server.lines)


def test_text_log_has_a_ready_line(new_server):
    server = new_server(log_format="text").spawn()
    until(lambda: any("ready" in line and "127.0.0.1:" in line for line in server.lines))
    assert server.log == []


def test_rust_log_chooses_what_is_logged(new_server):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = new_server(listen=[f"127.0.0.1:{port}"], env={"RUST_LOG": "warn"}).spawn()

    def connected():
        try:
            return connect(f"amqp://127.0.0.1:{port}")
        except ConnectionRefusedError:
            return None

    wire = until(connected)
    wire.send(spec.Channel.Flow(False))
    wire.expect_connection_error(540)
    server.wait_for_log(message="closing connection", peer=wire.address)
    assert "INFO" not in {entry["level"] for entry in server.log}


def test_orderly_close_is_not_logged_as_an_error(own_broker):
    own_broker.wire().close()
    own_broker.disconnect()
    own_broker.server.stop()
    assert [entry for entry in own_broker.server.log if entry["level"] == "WARN" and "peer" in entry] == []


def test_shards_are_pinned_to_the_usable_cpus_by_default(new_server):
    """A CPU quota may leave fewer usable CPUs than the affinity mask has."""
    server = new_server(shards=None).start()
    assert 1 <= server.ready["shards"] <= len(USABLE_CPUS)
    assert len(pinned_cpus(server)) == server.ready["shards"]


@pytest.mark.parametrize("count, expected", [(None, 1), (3, 3)])
def test_cpus_confines_the_shards(new_server, count, expected):
    server = new_server(shards=count, flags=["--cpus", str(USABLE_CPUS[-1])]).start()
    assert server.ready["shards"] == expected
    assert pinned_cpus(server) == {USABLE_CPUS[-1]}
    connect(server.url).close()


@pytest.mark.parametrize("separator", [",", "-"])
def test_cpus_takes_lists_and_ranges(new_server, separator):
    first = USABLE_CPUS[0]
    if first + 1 not in USABLE_CPUS:
        pytest.skip("needs two neighbouring CPUs")
    server = new_server(shards=2, flags=["--cpus", f"{first}{separator}{first + 1}"]).start()
    assert pinned_cpus(server) == {first, first + 1}


@pytest.mark.parametrize("second", ["127.0.0.1:0", "[::1]:0"])
def test_every_listen_address_leads_to_the_same_broker(new_server, shards, second):
    if "::" in second and not has_ipv6_loopback():
        pytest.skip("no IPv6 loopback")
    server = new_server(shards=shards, listen=["127.0.0.1:0", second]).start()
    one, other = map(connect, server.urls)
    one.call(spec.Queue.Declare(queue="shared"), spec.Queue.DeclareOk)
    other.publish("", "shared", b"m")
    assert other.get("shared").body == b"m"
    for wire in one, other:
        wire.close()


def test_port_of_another_program_is_refused(new_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        new_server(listen=["127.0.0.1:0", address]).check_refusal_to_start(address, "in use")


def test_port_of_another_shardmq_is_refused(new_server, shards):
    """With SO_REUSEPORT both would start, and share the clients between them."""
    address = new_server(shards=shards).start().ready["listen"]
    new_server(shards=shards, listen=[address]).check_refusal_to_start(address, "in use")


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--shards", "0"),
        ("--shards", "many"),
        ("--cpus", "first"),
        ("--cpus", "3-1"),
        ("--cpus", "1023"),
        ("--listen", "127.0.0.1:65536"),
        ("--sync", "never"),
        ("--memory-limit", "plenty"),
        ("--memory-limit", "15MiB"),
        ("--memory-limit", "0"),
        ("--disk-free-min", "10%"),
        ("--disk-free-min", ""),
        ("--unheard-of", "1"),
    ],
)
def test_bad_flag_is_named(new_server, flag, value):
    new_server(shards=None, flags=[flag, value]).check_refusal_to_start(flag)


def test_bad_log_format_is_named(new_server):
    new_server(log_format="xml").check_refusal_to_start("--log-format")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_signal_closes_every_connection_with_320_and_exits_with_0(own_broker, how):
    queue, wires = own_broker.queue(), [own_broker.wire() for _ in range(8)]
    own_broker.fill([queue], len(wires))
    for wire in wires:
        wire.get(queue)
    own_broker.connections[0].close()
    own_broker.server.process.send_signal(how)
    for wire in wires:
        wire.expect_connection_error(320, "shutdown")
    assert own_broker.server.wait() == 0


@pytest.mark.time_limit(20)
def test_shutdown_does_not_wait_for_ever_on_clients_that_do_not_answer(new_server):
    server = new_server(shards=4).start()
    broker = Broker(server.url, server)
    queue, stalled = broker.queue(), broker.wire()
    stalled.consume(queue, no_ack=True)
    for _ in range(16):
        broker.publish("", queue, bytes(1 << 20))
    broker.wire(handshake=False).greet()
    server.stop()
    broker.disconnect()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_restart_on_the_same_port_and_data_folder(new_server, ending):
    server = new_server().start()
    wire = connect(server.url)
    wire.call(spec.Connection.Close(200, "", 0, 0), spec.Connection.CloseOk, channel=0)
    wire.expect_hang_up()  # the broker closed first, so its side of the socket lingers in TIME_WAIT
    wire.sock.close()
    getattr(server, ending)()
    server.listen, server.shards = [server.ready["listen"]], 4
    connect(server.start().url).close()
