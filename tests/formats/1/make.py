"""Made data.tar.gz, with a shardmq that wrote format version 1. It is kept to show what the folder holds.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/1/make.py
"""

import subprocess
import tempfile
from pathlib import Path

from client import Broker
from server import Server


def define(channel):
    channel.exchange_declare("events", "topic", durable=True)
    channel.exchange_declare("regions", "headers", durable=True)
    channel.exchange_declare("inner", "direct", durable=True, internal=True)
    channel.queue_declare("orders", durable=True, arguments={"x-max-length": 1000})
    for queue in "audit", "backlog", "deleted":
        channel.queue_declare(queue, durable=True)
    channel.queue_bind("orders", "events", "order.*")
    channel.queue_bind("audit", "events", "*.created")
    channel.queue_bind("audit", "regions", arguments={"x-match": "all", "region": "north"})


def fill_backlog(broker):
    """More than the broker keeps in memory, so that it writes segments."""
    for number in range(48):
        broker.publish("", "backlog", b"%04d" % number * (16 << 10), delivery_mode=2)


def fill_journal(broker):
    properties = {"content_type": "text/plain", "timestamp": 1_700_000_000, "headers": {"region": "north"}}
    for body in b"acked", b"delivered", b"fresh":
        broker.publish("events", "order.created", body, delivery_mode=2, **properties)
    broker.publish("", "deleted", b"deleted", delivery_mode=2)
    broker.ch.queue_delete("deleted")


def take(broker, queue, count, acked):
    for number in range(count):
        method, _, _ = broker.get(queue, auto_ack=False)
        if number in acked:
            broker.ch.basic_ack(method.delivery_tag)


with tempfile.TemporaryDirectory() as folder:
    server = Server(folder, shards=1, flags=["--memory-limit", "16MiB"]).start()
    try:
        broker = Broker(server.url, server)
        define(broker.ch)
        fill_backlog(broker)
        fill_journal(broker)
        take(broker, "backlog", 6, acked={0, 1, 5})
        take(broker, "orders", 2, acked={0})
        broker.disconnect()
    finally:
        server.stop()
    assert list(Path(folder).glob("segments/*")) and list(Path(folder).glob("journal/*"))
    archive = Path(__file__).with_name("data.tar.gz")
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
