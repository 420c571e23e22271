"""A quota counts what every node lets through and holds."""

import contextlib
import time

from pika import spec

from cluster import LOCAL, SETTLE_S
from features import QUORUM
from management import Api, pick
from quotas import BODY, await_confirms, confirming, flooding, listening_wire, send_many, set_quota, status_of
from waiting import until


def test_quotas_span_the_nodes_and_a_change_of_leader(cluster):
    brokers, apis = [cluster.broker(id) for id in (1, 2, 3)], [Api(node.http_url) for node in cluster]
    classic, quorum = brokers[1].queue(LOCAL), brokers[0].queue({**QUORUM, **LOCAL})
    cluster.wait_until_replicated(quorum)

    set_quota(apis[0], "max-publish-rate", 100)
    wires = [confirming(broker.wire()) for broker in brokers]
    begin = time.monotonic()
    for wire in wires:
        send_many(wire, classic, 100)
    for wire in wires:
        await_confirms(wire, 100)
    # Each node by itself would be done in under a second. Each may take the burst before it hears of the others.
    assert time.monotonic() - begin >= 2
    apis[0].delete("vhost-limits/{v}/max-publish-rate")

    # The nodes hear of a new rate at different times, and still get like shares of it.
    queues = [broker.queue(LOCAL) for broker in brokers]
    set_quota(apis[0], "max-publish-rate", 0)
    with contextlib.ExitStack() as floods:
        for broker, queue in zip(brokers, queues, strict=True):
            floods.enter_context(flooding(broker.wire(), queue, 2000))
        set_quota(apis[0], "max-publish-rate", 600)

        def counts_at(total):
            def read():
                counts = [broker.ready(queue) for broker, queue in zip(brokers, queues, strict=True)]
                return sum(counts) >= total and counts

            return until(read, SETTLE_S)

        before = counts_at(600)
        shares = [after - first for first, after in zip(before, counts_at(sum(before) + 1500), strict=True)]
        assert min(shares) >= sum(shares) / 5, shares
    apis[0].delete("vhost-limits/{v}/max-publish-rate")
    for broker, queue in zip(brokers, queues, strict=True):
        broker.ch.queue_delete(queue)

    # A replicated message counts once.
    for _ in range(10):
        brokers[2].publish("", quorum, BODY)
    full = 310 * len(BODY)
    set_quota(apis[2], "max-message-bytes", full)

    def is_full(api):
        return pick(status_of(api, "/", "max-message-bytes"), "used", "state") == (full, "blocked")

    for api in apis:
        until(lambda api=api: is_full(api))
    cluster.kill(1)
    until(lambda: brokers[2].ready(quorum) == 10 and is_full(apis[2]), SETTLE_S)

    wire = confirming(listening_wire(brokers[2]))
    send_many(wire, quorum, 1)
    wire.expect(spec.Connection.Blocked)
    assert status_of(apis[1], "/", "max-message-bytes")["waiting"] == 1
    brokers[1].ch.queue_purge(classic)
    wire.expect(spec.Connection.Unblocked)
    await_confirms(wire, 1)

    # The last replica cannot lead, and its bytes still count. It may not have heard that the last message is committed.
    cluster.kill(2)
    until(lambda: 2 not in cluster[3].links(), SETTLE_S)
    until(lambda: status_of(apis[2], "/", "max-message-bytes")["used"] / len(BODY) in (10, 11), SETTLE_S)
