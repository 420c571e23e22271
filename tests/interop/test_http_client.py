"""AMQPStorm's management client, unchanged, drives the API."""

import pytest
from amqpstorm.management import ApiError, ManagementApi

from management import names, pick


@pytest.fixture
def storm(site):
    with ManagementApi(site.http_url, *site.login) as client:
        client.http_client.session.trust_env = False
        yield client


def test_describes_the_broker(site, storm):
    (node,) = storm.nodes()
    assert storm.overview()["node"] == storm.node(node["name"])["name"]
    assert storm.cluster_name()["name"] == storm.overview()["cluster_name"]
    assert pick(storm.whoami(), "name", "tags") == (site.login[0], ["administrator"])
    assert storm.aliveness_test(site.vhost) == {"status": "ok"}
    assert storm.healthchecks.get() == storm.healthchecks.get(node["name"]) == {"status": "ok"}


def test_declares_binds_publishes_and_gets(site, storm):
    here = {"virtual_host": site.vhost}
    storm.exchange.declare("front", "fanout", **here)
    storm.exchange.declare("back", "direct", **here)
    storm.queue.declare("q", durable=True, **here)
    storm.exchange.bind("back", "front", "k", **here)
    storm.queue.bind("q", "back", "k", **here)
    assert [binding["destination"] for binding in storm.exchange.bindings("front", **here)] == ["back"]
    assert [binding["source"] for binding in storm.queue.bindings("q", **here)] == ["", "back"]

    assert storm.basic.publish("hello", "k", "front", properties={"headers": {"n": 1}}, **here) == {"routed": True}
    (got,) = storm.basic.get("q", **here)
    assert (got.body, got.properties["headers"]) == ("hello", {"n": 1})

    storm.queue.unbind("q", "back", "k", **here)
    assert storm.basic.publish("lost", "k", "front", **here) == {"routed": False}
    storm.exchange.unbind("back", "front", "k", **here)
    assert storm.exchange.bindings("front", **here) == []


def test_purges_and_deletes(site, storm):
    site.fill([site.queue(name="q")], 3)
    site.exchange("topic", name="x")
    storm.queue.purge("q", site.vhost)
    assert site.ready("q") == 0
    for kind, name in (storm.queue, "q"), (storm.exchange, "x"):
        kind.delete(name, site.vhost)
        with pytest.raises(ApiError) as caught:
            kind.get(name, site.vhost)
        assert caught.value.error_code == 404


def test_lists_page_by_page(site, storm):
    queues = sorted(site.queues())
    assert names(storm.queue.list(site.vhost, page_size=5)) == queues
    assert names(storm.queue.list(site.vhost, name=r"q1\d$", use_regex=True, page_size=2)) == queues[2:8]


def test_manages_users_and_vhosts(site, storm):
    name = f"{site.vhost}-storm"
    site.made += [f"vhosts/{name}", f"users/{name}"]
    storm.virtual_host.create(name)
    storm.user.create(name, "secret", tags="monitoring,policymaker")
    storm.user.set_permission(name, name, configure_regex="^a")
    assert storm.user.get(name)["tags"] == ["monitoring", "policymaker"]
    assert storm.user.get_permissions(name) == [storm.user.get_permission(name, name)]
    site.wire_as(name, "secret", vhost=name).close()

    storm.user.delete_permission(name, name)
    assert name not in [entry["user"] for entry in storm.virtual_host.get_permissions(name)]
    storm.user.delete([name])
    storm.virtual_host.delete(name)
    assert name not in names(storm.user.list()) + names(storm.virtual_host.list())


def test_closes_a_connection(site, storm):
    wire = site.wire()
    name = site.connection_name(wire)
    site.settled(lambda: f"{name} (1)" in names(storm.channel.list()))
    assert storm.connection.get(name)["vhost"] == site.vhost
    storm.connection.close(name, reason="maintenance")
    wire.expect_connection_error(320, "maintenance")
