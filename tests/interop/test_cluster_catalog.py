"""What is declared on one node holds on all, and a minority changes nothing."""

import pytest

from cluster import LOCAL, SETTLE_S


def test_a_binding_works_on_every_node_once_it_is_answered(cluster):
    brokers = cluster.brokers()
    exchange = brokers[0].exchange("direct")
    for home in brokers:
        queue = home.queue(LOCAL)
        for n, binder in enumerate(brokers * 3):
            binder.ch.queue_bind(queue, exchange, f"{queue}.{n}")
            for publisher in brokers:
                publisher.publish(exchange, f"{queue}.{n}", b"", mandatory=True)
        assert home.ready(queue) == 27


@pytest.mark.parametrize("how", ["reset", "stall"])
def test_a_node_learns_what_was_declared_while_it_was_cut_off(new_cluster, how):
    cluster = new_cluster(proxied=True, peer_timeout="3s").start()
    one, _, three = cluster.brokers()
    cluster.partition(3, how=how)
    exchange = one.exchange("direct", durable=True)
    cluster.heal()
    three.until(lambda: three.exists(exchange), SETTLE_S)
