"""`--max-message-size`."""

import base64
import os

import pytest
from pika import spec

from backups import back_up, restore
from cluster import LOCAL
from management import message

MIB = 1 << 20
PUBLISH = "exchanges/{v}/amq.default/publish"


def test_a_low_limit_holds_however_the_message_arrives(new_site):
    site = new_site("--max-message-size", "1000")
    queue, wire = site.queue(), site.wire()
    # A publish that follows one like it takes a shorter path, and so does one whose frames arrive together.
    for sizes in [1001], [10, 10, 1001], [200_000]:
        for size in sizes:
            wire.publish("", queue, bytes(size))
        wire.expect_channel_error(406, f"message size {sizes[-1]} is larger than configured max size 1000")
    site.api.refused(400, "POST", PUBLISH, message(queue, "m" * 1001), "1001", "1000")
    site.api.post(PUBLISH, message(queue, "m" * 1000))
    site.publish("", queue, bytes(1000))
    assert [len(body) for body in site.bodies(queue)] == [10, 10, 1000, 1000]


@pytest.mark.time_limit(90)
def test_a_large_message_outlasts_a_crash_a_backup_and_a_lower_limit(new_site, new_server, tmp_path, monkeypatch):
    monkeypatch.setattr("wire.WAIT_S", 30)
    site, body = new_site("--max-message-size", "33MiB", "--memory-limit", "64MiB"), os.urandom(33 * MIB)
    assert "more than the memory limit" in site.server.output
    dead = site.queue()
    queue = site.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    site.store([queue], [body])
    encoded = {**message(dead, base64.b64encode(body).decode(), delivery_mode=2), "payload_encoding": "base64"}
    site.api.post(PUBLISH, encoded)
    wire = site.wire()
    wire.send(spec.Basic.Publish(exchange="", routing_key=queue))
    wire.header(len(body) + 1)
    wire.expect_channel_error(406, str(len(body)))

    site.server.flags = ["--max-message-size", "1KiB"]
    site.restart("kill")
    wire = site.wire()
    wire.send(spec.Basic.Reject(wire.get(queue).method.delivery_tag, requeue=False))
    wire.barrier()
    site.settled(lambda: site.ready(dead) == 2)
    back_up(site.server, tmp_path / "backup")
    site.end()
    site.server = restore(tmp_path / "backup", new_server())
    site.start()
    site.expect_bodies(dead, [body, body])


def test_a_large_message_is_replicated_to_nodes_with_a_lower_limit(new_cluster):
    cluster, body = new_cluster(flags=["--memory-limit", "128MiB"], shards=[1]), os.urandom(20 * MIB)
    cluster[1].flags = [*cluster[1].flags, "--max-message-size", "20MiB"]
    queue = cluster.start().broker(2).queue({**LOCAL, "x-queue-type": "quorum"})
    cluster.broker(1).store([queue], [body])
    cluster.kill(2)
    cluster.broker(3).expect_bodies(queue, [body])


@pytest.mark.parametrize("size, words", [("0", "more than zero"), ("129MiB", "at most 128.0 MiB")])
def test_a_limit_out_of_range_stops_start_up(new_server, size, words):
    new_server(env={"SHARDMQ_MAX_MESSAGE_SIZE": size}).check_refusal_to_start("SHARDMQ_MAX_MESSAGE_SIZE", words)
