"""A connection moves to the shard that has its traffic, and its client notices nothing."""

import ssl

import pika
import pytest
import trustme

from management import Api
from waiting import until

SHARDS = 4

pytestmark = pytest.mark.time_limit(40)


class Stream:
    """Numbered messages through one queue, from several publishers to one consumer, one client for each shard."""

    def __init__(self, server, params):
        self.api = Api(server.http_url)
        self.clients = [pika.BlockingConnection(params).channel() for _ in range(SHARDS)]
        self.consumer, *self.publishers = self.clients
        self.consumer.queue_declare("hot", durable=True)
        self.consumer.basic_qos(prefetch_count=50)
        self.tag = self.consumer.basic_consume("hot", self.take)
        self.sent, self.got = 0, [[] for _ in self.publishers]

    def take(self, channel, method, properties, body):
        assert not method.redelivered
        publisher, number = map(int, body.split())
        self.got[publisher].append(number)
        channel.basic_ack(method.delivery_tag)

    def shards(self):
        return [connection["shard"] for connection in self.api.get("connections")]

    def flow(self):
        """Leaves messages in flight, so that a move meets some."""
        for number in range(self.sent, self.sent + 100):
            for index, publisher in enumerate(self.publishers):
                publisher.basic_publish("", "hot", b"%d %d" % (index, number), pika.BasicProperties(delivery_mode=2))
        self.sent += 100
        self.consumer.connection.process_data_events(0.02)
        shards = self.shards()
        assert len(shards) == SHARDS
        return shards

    def flow_until_all_have_moved(self):
        assert len(set(self.shards())) == SHARDS
        home = self.api.get("queues/%2F/hot")["shard"]
        until(lambda: self.flow() == [home] * SHARDS, 20)

    def check_whole_and_in_order(self):
        self.flow()
        while sum(map(len, self.got)) < self.sent * len(self.publishers):
            self.consumer.connection.process_data_events(0.05)
        assert self.got == [list(range(self.sent))] * len(self.publishers)


@pytest.fixture
def stream(new_server):
    server = new_server(shards=SHARDS).start()
    return Stream(server, pika.URLParameters(server.url))


def test_messages_keep_their_order_through_a_move(stream):
    stream.flow_until_all_have_moved()
    stream.check_whole_and_in_order()


def test_a_moved_connection_is_served_like_any_other(stream):
    exclusive = [client.queue_declare("", exclusive=True).method.queue for client in stream.clients]
    stream.flow_until_all_have_moved()
    stream.consumer.basic_cancel(stream.tag)
    for number, client in enumerate(stream.clients):
        client.confirm_delivery()
        client.queue_declare(f"q{number}", durable=True)
        client.basic_publish("", f"q{number}", b"m", pika.BasicProperties(delivery_mode=2))
        assert client.queue_delete(f"q{number}").method.message_count == 1
    stream.api.delete("connections/username/guest")
    for client in stream.clients:
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
            client.connection.sleep(10)
    until(lambda: not {queue["name"] for queue in stream.api.get("queues")} & set(exclusive))
    assert stream.shards() == []


def test_tls_moves_too(new_server, tmp_path):
    authority, pem, context = trustme.CA(), tmp_path / "own.pem", ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context)
    flags = ["--tls-listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem]
    server = new_server(shards=SHARDS, flags=flags).start()
    params = pika.URLParameters(f"amqp://guest:guest@{server.ready['tls_listen']}/%2F")
    params.ssl_options = pika.SSLOptions(context, "127.0.0.1")
    stream = Stream(server, params)
    stream.flow_until_all_have_moved()
    stream.check_whole_and_in_order()


def test_pinned_connections_stay(new_server):
    server = new_server(shards=SHARDS, flags=["--pin-connections"]).start()
    stream = Stream(server, pika.URLParameters(server.url))
    for _ in range(30):
        assert len(set(stream.flow())) == SHARDS
    stream.check_whole_and_in_order()
