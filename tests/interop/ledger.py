"""Confirmed load on quorum queues through every node, the faults it runs through, and the promises it checks."""

import itertools
import threading
import time
from collections import Counter, defaultdict

import pika
from pika import spec

from cluster import LOCAL, SETTLE_S
from features import QUORUM
from storage import PERSISTENT
from waiting import until
from wire import Wire

WINDOW = 60  # unconfirmed publishes of one publisher
PREFETCH = 10
PACE_S = 0.01  # between two bursts of one message for each queue
PROGRESS = 20  # confirms or deliveries for each queue: more than can have been under way
PADDING = b"." * 200


def parse(body):
    """Gives the publisher's number and the publish's."""
    publisher, number, padding = body.split(b" ")
    assert padding == PADDING
    return int(publisher), int(number)


class Client(threading.Thread):
    """One connection, which never subscribes or connects again."""

    def __init__(self, node, queues):
        super().__init__(daemon=True)
        self.node, self.queues = node.id, queues
        self.wire = Wire(pika.URLParameters(node.url))
        self.failure = None
        self.doomed = False  # its node is about to be killed
        self.stopping = False

    def run(self):
        try:
            while not self.stopping:
                self.step()
        except Exception as error:
            if not (self.doomed and isinstance(error, ConnectionError)):
                self.failure = error

    def events(self):
        """Those that have arrived, or do so very soon."""
        event = self.wire.poll(PACE_S)
        while event:
            yield event
            event = self.wire.events and self.wire.events.popleft()

    def stop(self):
        self.stopping = True
        self.join()
        self.wire.sock.close()


class Publisher(Client):
    def __init__(self, node, queues, serial):
        super().__init__(node, queues)
        self.serial, self.sent, self.unconfirmed, self.nacked = serial, 0, set(), set()
        self.confirmed = {queue: {} for queue in queues}  # the time of each confirm, by the publish's number
        self.due = 0
        self.wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)

    def queue_of(self, number):
        return self.queues[number % len(self.queues)]

    def counts(self):
        return [len(confirms) for confirms in self.confirmed.values()]

    def step(self):
        if len(self.unconfirmed) < WINDOW and time.monotonic() >= self.due:
            self.due = time.monotonic() + PACE_S
            for _ in self.queues:
                self.sent += 1
                self.unconfirmed.add(self.sent)
                body = b"%d %d %s" % (self.serial, self.sent, PADDING)
                self.wire.publish("", self.queue_of(self.sent), body, mandatory=True, delivery_mode=PERSISTENT)
        for event in self.events():
            assert event.is_a((spec.Basic.Ack, spec.Basic.Nack)), f"a publisher got {event.method}"
            tag = event.method.delivery_tag
            assert tag in self.unconfirmed, f"confirm {tag} is repeated or unknown"
            for number in [n for n in self.unconfirmed if n <= tag] if event.method.multiple else [tag]:
                if event.is_a(spec.Basic.Ack):
                    self.confirmed[self.queue_of(number)][number] = time.monotonic()
                else:
                    self.nacked.add(number)
                self.unconfirmed.remove(number)

    def longest_pause(self, since):
        """Between two confirms for one queue, of which the second came after `since`."""
        pairs = (pair for times in self.confirmed.values() for pair in itertools.pairwise(list(times.values())))
        return max(later - earlier for earlier, later in pairs if later > since)


class Consumer(Client):
    def __init__(self, node, queues):
        super().__init__(node, queues)
        self.received = {queue: [] for queue in queues}  # each message with its redelivered flag
        self.wire.qos(PREFETCH)
        for queue in queues:
            self.wire.send(spec.Basic.Consume(queue=queue, consumer_tag=queue, nowait=True))

    def counts(self):
        return [len(deliveries) for deliveries in self.received.values()]

    def step(self):
        for event in self.events():
            assert event.is_a(spec.Basic.Deliver), f"a consumer got {event.method}"
            self.received[event.method.consumer_tag].append((parse(event.body), event.method.redelivered))
            self.wire.ack(event)


class Ledger:
    """Each node first leads two new queues: one with a consumer on every node, and one that is only read at the end.

    Each fault returns the longest pause, in seconds, that a publisher on another node saw in its confirms.
    """

    def __init__(self, cluster):
        self.cluster, self.publishers, self.consumers = cluster, [], []
        brokers, arguments = cluster.brokers(), {**QUORUM, **LOCAL, "x-delivery-limit": -1}
        self.busy, self.archives = ([broker.queue(arguments) for broker in brokers] for _ in range(2))
        for broker in brokers:
            broker.disconnect()

    def __enter__(self):
        self.attach(*self.cluster.nodes)
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.settle()
        finally:
            for client in self.clients():
                client.stop()

    def clients(self, ids=None):
        alive = [client for client in self.publishers + self.consumers if not client.doomed]
        return [client for client in alive if ids is None or client.node in ids]

    def publish_on(self, id):
        self.publishers.append(Publisher(self.cluster[id], self.busy + self.archives, len(self.publishers)))
        self.publishers[-1].start()
        return self.publishers[-1]

    def attach(self, *ids):
        for id in ids:
            self.publish_on(id)
            self.consumers.append(Consumer(self.cluster[id], self.busy))
            self.consumers[-1].start()
        self.progress()

    def check_clients(self):
        for client in self.publishers + self.consumers:
            assert not client.failure, f"on node {client.node}: {client.failure!r}"

    def wait(self, complaints):
        """Until `complaints` gives none."""
        deadline = time.monotonic() + SETTLE_S
        while found := complaints():
            self.check_clients()
            assert time.monotonic() < deadline, f"{len(found)} left, such as {found[:6]}"
            time.sleep(0.02)
        self.check_clients()

    def progress(self, ids=None):
        """Waits for every client on these nodes to get on with every queue."""
        goals = {client: [count + PROGRESS for count in client.counts()] for client in self.clients(ids)}
        self.wait(
            lambda: [
                f"the {type(client).__name__} on node {client.node} is stuck at {queue}"
                for client, wanted in goals.items()
                for queue, count, goal in zip(client.queues, client.counts(), wanted)
                if count < goal
            ]
        )

    def carry_on_without(self, ids, since):
        others = self.cluster.others(*ids)
        publishers = [client for client in self.clients(others) if isinstance(client, Publisher)]
        self.progress(others)
        assert not any(publisher.nacked for publisher in publishers), "a majority has nacked"
        return max(publisher.longest_pause(since) for publisher in publishers)

    def take_down(self, *ids):
        for client in self.clients(ids):
            client.doomed = True
        self.cluster.kill(*ids)

    def kill(self, *ids):
        """Kills these nodes at the same moment, and starts them again."""
        since = time.monotonic()
        self.take_down(*ids)
        pause = self.carry_on_without(ids, since) if len(ids) == 1 else None
        self.cluster.start(*ids)
        self.attach(*ids)
        self.wait_until_replicated()
        return pause

    def freeze(self, id):
        since = time.monotonic()
        self.cluster[id].freeze()
        pause = self.carry_on_without([id], since)
        self.cluster[id].thaw()
        self.recover([id])
        return pause

    def isolate(self, *ids, how):
        since = time.monotonic()
        self.cluster.partition(*ids, how=how)
        latecomers = [self.publish_on(id) for id in ids]
        pause = self.carry_on_without(ids, since)
        for publisher in latecomers:
            until(lambda publisher=publisher: publisher.sent >= WINDOW, SETTLE_S)
            assert not any(publisher.counts()), "a minority has confirmed"
        self.cluster.heal()
        self.recover(ids)
        return pause

    def recover(self, ids):
        """A node that was away for long may have nacked."""
        self.progress()
        for publisher in self.publishers:
            if publisher.node in ids:
                publisher.nacked.clear()
        self.wait_until_replicated()

    def wait_until_replicated(self):
        """So that the next fault finds a majority."""
        for queue in self.busy + self.archives:
            self.cluster.wait_until_replicated(queue)

    def confirmed(self, queue):
        return {(publisher.serial, number) for publisher in self.publishers for number in publisher.confirmed[queue]}

    def delivered(self, queue):
        return [delivery for consumer in self.consumers for delivery in list(consumer.received[queue])]

    def settle(self):
        publishers = [publisher for publisher in self.publishers if not publisher.doomed]
        for publisher in publishers:
            publisher.due = float("inf")
        self.wait(lambda: [f"node {it.node} owes confirm {n}" for it in publishers for n in list(it.unconfirmed)])
        for publisher in self.publishers:
            publisher.stop()
        reader = self.cluster.broker(min(self.cluster.nodes))
        for queue in self.busy:
            self.check_deliveries(queue)
            until(lambda queue=queue: reader.ready(queue) == 0, SETTLE_S)
        for queue in self.archives:
            self.check_archive(reader, queue)
        self.check_clients()
        for consumer in self.consumers:
            consumer.stop()
        for queue in self.busy + self.archives:
            reader.ch.queue_delete(queue)
        reader.disconnect()
        self.cluster.check_alive()

    def check_deliveries(self, queue):
        confirmed = self.confirmed(queue)
        self.wait(lambda: [f"{queue} lost {it}" for it in confirmed - {it for it, _ in self.delivered(queue)}])
        unflagged = Counter(message for message, redelivered in self.delivered(queue) if not redelivered)
        assert [message for message, count in unflagged.items() if count > 1] == [], "repeated without the flag"
        for consumer in self.consumers:
            self.check_order(queue, [message for message, redelivered in consumer.received[queue] if not redelivered])

    def check_archive(self, reader, queue):
        count, wire = reader.ready(queue), reader.wire()
        wire.consume(queue, no_ack=True)
        stored = [parse(event.body) for event in wire.deliveries(count)]
        wire.close()
        assert sorted(self.confirmed(queue) - set(stored)) == [], f"{queue} lost these"
        self.check_order(queue, stored)

    def check_order(self, queue, messages):
        last = defaultdict(int)
        for serial, number in messages:
            assert self.publishers[serial].queue_of(number) == queue
            assert number > last[serial], f"{queue} has {number} of publisher {serial} after {last[serial]}"
            last[serial] = number
