"""A cluster as its operator sees it: through the HTTP API, the commands and the metrics of each node."""

import contextlib
import itertools
import threading

import pika
from prometheus_client.parser import text_string_to_metric_families

from cluster import LOCAL, SETTLE_S
from manage import Commands
from management import Api
from waiting import until

QUORUM = {"x-queue-type": "quorum"}


class Operator:
    """Methods that take a node's id ask that node."""

    def __init__(self, cluster):
        self.cluster = cluster

    def api(self, id, **options):
        return Api(self.cluster[id].http_url, **options)

    def commands(self, id):
        return Commands(self.cluster[id].http_url)

    def name(self, id):
        return f"shardmq-{id}@{self.cluster.host}"

    def names(self, *ids):
        return [self.name(id) for id in ids]

    def declare(self, id, name, arguments=None):
        """The queue, or its leader, is on that node."""
        api, path = self.api(id), f"queues/{{v}}/{name}"
        while True:
            api.put(path, {"durable": True, "arguments": {**LOCAL, **(arguments or {})}})
            if self.expect(id, path, state="running")["node"] == self.name(id):
                return name
            api.delete(path)  # on busy cores, another replica can win the first election

    def nodes(self, id, field):
        return {node["id"]: node[field] for node in self.api(id).get("cluster")["nodes"]}

    def expect(self, id, path, **fields):
        """Waits for an object to have these values; gives the object."""
        api, seen = self.api(id), {}

        def matches():
            seen["object"] = api.get(path)
            seen["fields"] = {field: seen["object"].get(field) for field in fields}
            return seen["fields"] == fields

        with contextlib.suppress(AssertionError):
            until(matches, SETTLE_S)
        assert seen.get("fields") == fields
        return seen["object"]

    def wait_until_whole(self):
        """Each node reaches all others, and each queue has its leader and replicas."""
        for id in self.cluster.nodes:
            until(lambda id=id: self.nodes(id, "reachable") == dict.fromkeys(self.cluster.nodes, True), SETTLE_S)
            self.expect(id, "cluster", troubled_queues=[])

    def check(self, id, name):
        """Gives a health check's status and answer."""
        response = self.api(id).send("GET", f"health/checks/{name}")
        return response.status_code, response.json()

    def metric(self, id, name, label=None):
        """Gives the value or, with `label`, the values by that."""
        families = text_string_to_metric_families(self.api(id, login=None).send("GET", "/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return {sample.labels[label]: sample.value for sample in samples} if label else samples[0].value


class Publisher(threading.Thread):
    """Publishes numbered messages to each queue until the block ends, on any node that lets it."""

    def __init__(self, cluster, queues):
        super().__init__(daemon=True)
        self.cluster, self.queues = cluster, queues
        self.confirmed = {queue: set() for queue in queues}
        self._ending = threading.Event()

    def run(self):
        numbers = itertools.count()
        for node in itertools.cycle(list(self.cluster)):
            if self._ending.wait(0.01):
                return
            if ready := node.ready:
                with contextlib.suppress(pika.exceptions.AMQPError, OSError):
                    self._publish(pika.URLParameters(f"amqp://{ready['listen']}"), numbers)

    def _publish(self, parameters, numbers):
        with pika.BlockingConnection(parameters) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            while not self._ending.wait(0.005):
                body = b"%d" % next(numbers)
                for queue in self.queues:
                    channel.basic_publish("", queue, body)
                    self.confirmed[queue].add(body)

    def wait_for_more(self):
        goal = len(self.confirmed[self.queues[-1]]) + 5
        until(lambda: len(self.confirmed[self.queues[-1]]) >= goal, SETTLE_S)

    def check_nothing_is_lost(self, broker):
        for queue, confirmed in self.confirmed.items():
            assert confirmed - set(broker.bodies(queue)) == set()

    def __enter__(self):
        self.start()
        self.wait_for_more()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self.join(SETTLE_S)
        assert not self.is_alive(), "a publish got no answer"
