"""With only the secret, nobody between two nodes can change their traffic or pass for one of them."""

import contextlib
import select
import socket
import ssl
import struct
from pathlib import Path

import trustme

from cluster import BASE_PORT, LOCAL, SETTLE_S
from features import QUORUM
from peer import GREETING_SIZE, MAGIC, greeting, read_exactly
from waiting import until


def test_a_changed_byte_closes_the_link_and_is_never_delivered(new_cluster):
    cluster, body, changed = new_cluster(proxied=True).start(), b"x" * (256 << 10), []
    queue = cluster.broker(1).queue({**QUORUM, **LOCAL})
    cluster.wait_until_replicated(queue)

    def change_once(data):
        if changed or len(data) < 8 << 10:
            return data
        changed.append(True)
        return data[:4000] + bytes([data[4000] ^ 1]) + data[4001:]

    cluster.proxies[2, 1].alter = change_once
    cluster.broker(2).store([queue], [body])
    assert changed
    cluster.broker(3).expect_bodies(queue, [body])
    assert "decrypt" in cluster[1].wait_for_log(message="lost the link with a peer", node=2)["cause"]


def test_greetings_that_are_changed_to_leave_out_tls_get_no_link(new_cluster):
    cluster = new_cluster(2, proxied=True)
    for proxy in cluster.proxies.values():
        proxy.alter = lambda data: data.replace(MAGIC + struct.pack("<HH", 1, 2), MAGIC + struct.pack("<HH", 1, 1))
    for node in cluster:
        node.start()
    for node in cluster:
        node.wait_for_cause("wrong cluster secret", "alters their traffic")
        assert not node.links()


def test_a_proof_of_the_secret_is_worthless_in_another_tls_session(new_cluster):
    cluster = new_cluster(2)
    as_server, as_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trustme.CA().issue_cert("shardmq-peer").configure_cert(as_server)
    as_client.check_hostname = False
    as_client.verify_mode = ssl.CERT_NONE
    with socket.create_server((cluster.host, 0)) as listener:
        cluster[2].peers[1] = "{}:{}".format(*listener.getsockname())
        for node in cluster:
            node.start()
        with listener.accept()[0] as caller, socket.create_connection((cluster.host, BASE_PORT + 1)) as called:
            called.sendall(read_exactly(caller, GREETING_SIZE))
            caller.sendall(read_exactly(called, GREETING_SIZE))
            with as_server.wrap_socket(caller, server_side=True) as one, as_client.wrap_socket(called) as other:
                other.sendall(read_exactly(one, 32))
                assert read_exactly(other, 32) == bytes(32)
    cluster[1].wait_for_cause("wrong cluster secret")


def test_callers_that_prove_nothing_take_little_memory(new_cluster):
    cluster = new_cluster(2)
    status = Path(f"/proc/{cluster[1].start().process.pid}/status")

    def resident():
        return int(status.read_text().partition("VmRSS:")[2].split()[0]) << 10

    # All but the end of the largest handshake message that TLS allows.
    hello = b"\x01\x00\xff\xff" + bytes(60_000)
    parts = [hello[at : at + 16_000] for at in range(0, len(hello), 16_000)]
    records = b"".join(b"\x16\x03\x01" + struct.pack(">H", len(part)) + part for part in parts)
    before = resident()
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection((cluster.host, BASE_PORT + 1))) for _ in range(500)]
        for caller in callers:
            caller.sendall(greeting(2, 2) + records)
        until(lambda: len(select.select(callers, [], [], 0)[0]) >= 32, SETTLE_S)
        assert resident() - before < 16 << 20
    cluster.start(2)
