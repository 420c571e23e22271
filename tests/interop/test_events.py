"""The exchange amq.rabbitmq.event. Keys and headers are those of RabbitMQ's event exchange plugin."""

import json
import time
from base64 import b64encode

import pika
import pytest
from pika import spec

from accounts import Logins, definitions_flags, password_of, permission, refused, user
from auditing import EVENTS, Subscriber, lines, logged
from cluster import LOCAL, SETTLE_S
from features import QUORUM
from management import EVERYTHING, Api, message, names
from operating import Operator
from peer import OldPeer
from storage import PERSISTENT, StoringBroker
from test_cluster_feature_level import released  # noqa: F401
from waiting import until

ACCOUNTS = {
    "vhosts": [{"name": "/"}, {"name": "other"}],
    "users": [user("guest", "administrator"), user("app", "policymaker"), user("watcher", "monitoring")],
    "permissions": [*(permission(name, "/") for name in ("guest", "app", "watcher")), permission("app", "other")],
}
BINDING = {"vhost": "/", "source": EVENTS, "destination": "q", "destination_type": "queue", "routing_key": "user.#"}
SUBSCRIPTION = {"queues": [{"vhost": "/", "name": "q", "durable": True}], "bindings": [BINDING]}


@pytest.fixture
def broker(new_broker, tmp_path):
    return new_broker(*definitions_flags(tmp_path, ACCOUNTS), shards=3)


def test_a_clients_work_in_another_vhost_is_published(broker):
    events, by = Subscriber(broker), {"user_who_performed_action": "app", "vhost": "other"}
    with Logins(broker.server.url) as logins:
        channel = logins.channel("app", "other")
        channel.queue_declare("q", durable=True, arguments={"x-max-length": 5})
        channel.exchange_declare("x", "topic", auto_delete=True)
        channel.queue_bind("q", "x", "k", {"z": "y"})
        channel.exchange_bind("x", "amq.direct", "up")
        channel.queue_declare("own", exclusive=True)
        channel.basic_qos(prefetch_count=7)
        for queue, tag in ("q", "cancelled"), ("q", "deleted"), ("own", "closed"):
            channel.basic_consume(queue, print, consumer_tag=tag)
        channel.basic_cancel("cancelled")
        channel.connection.channel().queue_delete("q")
        logins.expect_bad_login("app", "wrong")

    closed = events.one("connection.closed", **by)
    connection = events.one("connection.created", pid=closed["pid"], name=closed["name"], user="app", **by)
    assert (connection["peer_host"], connection["protocol"]) == ("{127,0,0,1}", "{0,9,1}")
    assert connection["name"] == f"127.0.0.1:{connection['peer_port']} -> 127.0.0.1:{connection['port']}"
    assert '{<<"product">>,longstr,<<"Pika Python Client Library">>}' in connection["client_properties"]
    events.one("user.authentication.success", name="app", connection_name=connection["name"], auth_mechanism="PLAIN")
    events.one("user.authentication.failure", name="app", ssl=False)
    pid = events.one("channel.created", connection=connection["pid"], number=1, **by)["pid"]
    events.one("channel.closed", pid=pid)
    arguments = ['{<<"x-max-length">>,signedint,5}']
    events.one("queue.created", name="q", durable=True, type="rabbit_classic_queue", arguments=arguments, **by)
    events.one("exchange.created", name="x", type="topic", auto_delete=True, internal=False, **by)
    for key in "binding.created", "binding.deleted":
        events.one(key, source_name="x", destination_name="q", destination_kind="queue", routing_key="k")
        events.one(key, source_name="amq.direct", destination_name="x", destination_kind="exchange")
    for tag in "cancelled", "deleted", "closed":
        events.one("consumer.created", consumer_tag=tag, channel=pid, ack_required=True, prefetch_count=7, **by)
        events.one("consumer.deleted", consumer_tag=tag, channel=pid)
    events.one("exchange.deleted", name="x", user_who_performed_action="rmq-internal")
    for name in "q", "own":
        events.one("queue.deleted", name=name, **by)
    method, properties, body = events.seen[-1]
    assert (method.exchange, properties.delivery_mode, body) == (EVENTS, PERSISTENT, b"")
    assert properties.timestamp == properties.headers["timestamp_in_ms"] // 1000 == pytest.approx(time.time(), abs=60)


def test_administration_is_published_without_secrets(broker):
    events, api = Subscriber(broker), Api(broker.server.http_url, vhost="v")
    policy = {"pattern": "^q$", "definition": {"max-length": 3}}
    for path, body in [
        ("vhosts/v", {"description": "first"}),
        ("vhosts/v", {"description": "second"}),
        ("queues/v/q", {"durable": True}),
        ("users/u", {"password": "a-secret", "tags": "management"}),
        ("users/u", {"password": "a-secret-too", "tags": "monitoring"}),
        ("users/u", {"password_hash": "", "tags": ""}),
    ]:
        api.put(path, body)
    for path, body in [
        ("permissions/v/u", {**EVERYTHING, "read": "c"}),
        ("topic-permissions/v/u", {"exchange": "amq.topic", "write": "b", "read": "c"}),
        ("policies/v/p", policy),
        ("operator-policies/v/o", {**policy, "apply-to": "queues"}),
        ("vhost-limits/v/max-queues", {"value": 3}),
        ("parameters/vhost-limits/v/limits", {"value": {"max-queues": 5, "max-connections": 6}}),
        ("user-limits/u/max-channels", {"value": 4}),
        ("global-parameters/g", {"value": "a-secret"}),
    ]:
        api.put(path, body)
        api.delete(path)
    api.delete("users/u")
    Api(broker.server.http_url, ("a-secret", "typed in the wrong order")).refused(401, "GET", "overview")
    token = b64encode(b"guest:the rest of a token").decode()
    Api(broker.server.http_url, None).refused(401, "GET", "overview", headers={"Authorization": f"Bearer {token}"})
    api.delete("vhosts/v")

    for key, headers in [
        ("vhost.deleted", {"name": "v"}),
        ("vhost.created", {"name": "v", "description": "first"}),
        ("vhost.updated", {"name": "v", "description": "second"}),
        ("queue.created", {"name": "q", "vhost": "v"}),
        ("queue.deleted", {"name": "q", "vhost": "v"}),
        *((f"user.{what}", {"name": "u"}) for what in ("created", "password.changed", "password.cleared", "deleted")),
        ("user.tags.set", {"name": "u", "tags": ["monitoring"]}),
        ("permission.created", {"user": "u", "vhost": "v", "read": "c"}),
        ("permission.deleted", {"user": "u", "vhost": "v"}),
        ("topic.permission.created", {"user": "u", "exchange": "amq.topic", "write": "b"}),
        ("topic.permission.deleted", {"user": "u", "vhost": "v"}),
        ("policy.set", {"name": "p", "vhost": "v", "apply-to": "all", "priority": 0, **policy}),
        ("policy.cleared", {"name": "p"}),
        ("queue.policy.updated", {"name": "q", **policy}),
        ("queue.policy.cleared", {"name": "q"}),
        ("parameter.set", {"component": "operator_policy", "name": "o"}),
        ("operator.policy.cleared", {"name": "o"}),
        ("vhost.limits.set", {"vhost": "v", "max-queues": 3}),
        ("vhost.limits.set", {"vhost": "v", "max-queues": 5, "max-connections": 6}),
        ("user.limits.set", {"username": "u", "max-channels": 4}),
        ("user.limits.cleared", {"username": "u"}),
        ("parameter.set", {"component": "global", "name": "g"}),
        ("parameter.cleared", {"component": "global", "name": "g"}),
    ]:
        events.one(key, user_who_performed_action="guest", **headers)
    assert "a-secret" not in str([properties.headers for _, properties, _ in events.seen])
    assert events.all("http.request") == []
    assert [it["name"] for it in events.all("user.authentication.failure")] == ["", ""]


def test_only_tagged_users_bind_and_nobody_forges_or_diverts_events(broker):
    admin, app = Api(broker.server.http_url), Api(broker.server.http_url, ("app", password_of("app")))
    events, queue, exchange = Subscriber(broker, "user.#"), broker.queue(), broker.exchange("fanout")
    assert admin.get(f"exchanges/%2F/{EVENTS}")["internal"] and EVENTS not in names(admin.get("exchanges/other"))
    with Logins(broker.server.url) as logins:
        with refused(403, "monitoring"):
            logins.channel("app", "/").queue_bind(queue, EVENTS, "#")
        with refused(403, "monitoring"):
            logins.channel("app", "/").exchange_bind(exchange, EVENTS, "#")
        logins.channel("watcher", "/").exchange_bind(exchange, EVENTS, "nothing")
        for forge in [
            lambda channel: channel.basic_publish(EVENTS, "user.forged", b""),
            lambda channel: channel.exchange_bind(EVENTS, exchange),
            lambda channel: channel.exchange_declare("x", arguments={"alternate-exchange": EVENTS}),
            lambda channel: channel.queue_declare("q", arguments={"x-dead-letter-exchange": EVENTS}),
            lambda channel: channel.exchange_delete(EVENTS),
        ]:
            with refused(403):
                forge(logins.channel("guest", "/"))
    app.refused(401, "POST", f"bindings/%2F/e/{EVENTS}/q/{queue}", {"routing_key": "#"}, "monitoring")
    app.refused(400, "POST", f"exchanges/%2F/{EVENTS}/publish", message("user.forged"))
    inward = {"vhost": "/", "source": exchange, "destination": EVENTS, "destination_type": "exchange"}
    admin.refused(400, "POST", "definitions", {"bindings": [{**inward, "routing_key": ""}]}, "own events")

    spy = broker.queue(bind="amq.fanout")
    for name, pattern, definition in [
        ("divert", "event$", {"alternate-exchange": "amq.fanout"}),
        ("alternate", "^amq.direct$", {"alternate-exchange": EVENTS}),
        ("dead", queue, {"dead-letter-exchange": EVENTS, "dead-letter-routing-key": "user.forged"}),
    ]:
        app.put(f"policies/%2F/{name}", {"pattern": pattern, "definition": definition})
    broker.publish("amq.direct", "user.forged", b"")
    broker.publish("", queue, b"")
    broker.ch.basic_reject(broker.get(queue, auto_ack=False)[0].delivery_tag, requeue=False)
    broker.ready(queue)
    admin.put("users/last", {"tags": ""})
    events.one("user.created", name="last")
    assert events.all("user.forged") == [] and broker.ready(spy) == 0


def test_no_binding_after_the_tag_is_gone_and_no_event_through_a_trace_or_an_exclusive_queue(broker):
    admin, app = Api(broker.server.http_url), Api(broker.server.http_url, ("app", password_of("app")))
    admin.put("vhosts/%2F/tracing")
    with Logins(broker.server.url) as logins:
        spy, watcher = logins.channel("app", "/"), logins.channel("watcher", "/")
        for channel, queue, exchange in (spy, "traces", "amq.rabbitmq.trace"), (watcher, "own", EVENTS):
            channel.queue_declare(queue, exclusive=True)
            channel.queue_bind(queue, exchange, "#")
        admin.put("users/watcher", user("watcher"))
        until(lambda: watcher.queue_declare("own", passive=True).method.message_count > 1)
        for path in "messages", "dead-letters":
            app.refused(400, "GET", f"queues/%2F/own/{path}", None, "exclusive")
        app.refused(400, "POST", "queues/%2F/own/get", {"count": 1, "ackmode": "ack_requeue_true"}, "exclusive")
        assert watcher.basic_get("own", auto_ack=True)[0].exchange == EVENTS
        watcher.basic_publish("", "marker", b"")
        assert until(lambda: spy.basic_get("traces")[0]).routing_key == "publish."
        with refused(403, "monitoring"):
            watcher.queue_bind("own", EVENTS, "user.#")


def test_a_binding_survives_a_crash_and_an_export_and_needs_no_http_listener(broker, new_server, tmp_path):
    api = Api(broker.server.http_url)
    api.post("definitions", SUBSCRIPTION)
    (left_out,) = api.post("definitions/other", SUBSCRIPTION)["not_honoured"]
    assert EVENTS in left_out
    broker.restart("kill")
    exported = Api(broker.server.http_url).get("definitions")
    assert exported["bindings"] == [{**BINDING, "arguments": {}}] and exported["exchanges"] == []

    server = new_server(http="off", flags=definitions_flags(tmp_path, exported)).start()
    copy = StoringBroker(server)
    assert copy.get("q")[0].routing_key == "user.authentication.success"
    copy.disconnect()


def test_alarms_are_published_and_large_values_are_cut(broker):
    queue = broker.ch.queue_declare("", exclusive=True).method.queue
    for key in "alarm.*", "exchange.created":
        broker.ch.queue_bind(queue, EVENTS, key)
    broker.exchange("direct", arguments={"a": 1, "b": "b" * 100_000})
    headers = broker.get(queue)[1].headers
    assert (headers["arguments"], headers["truncated"]) == (['{<<"a">>,signedint,1}'], True)

    durable, wire = broker.queue(), broker.confirming_wire()
    broker.server.limit_file_size(0)
    wire.publish("", durable, b"m", delivery_mode=PERSISTENT)
    wire.flush()
    method, properties, _ = broker.get(queue)
    assert (method.routing_key, properties.headers["source"]) == ("alarm.set", "disk")
    broker.server.limit_file_size()
    logged(broker.server, "alarm.cleared")
    assert broker.get(queue)[0].routing_key == "alarm.cleared"


def test_each_event_of_a_cluster_arrives_once_and_every_node_lists_all(cluster):
    operator, brokers = Operator(cluster), {id: cluster.broker(id) for id in (1, 2, 3)}
    operator.expect(1, "cluster", feature_level=2)
    events = Subscriber(brokers[1], "queue.*", "binding.*", "user.created")
    for id, arguments in (2, QUORUM), (3, LOCAL):
        queue, other = brokers[id].queue(arguments, bind="amq.direct", name=f"q{id}"), brokers[id % 3 + 1]
        other.ch.queue_declare(queue, durable=True, arguments=arguments)
        other.ch.queue_delete(queue)
    brokers[2].queue({**QUORUM, "x-expires": 100}, name="expiring")
    events.one("queue.deleted", name="expiring", reason="x-expires")
    for id in 1, 2, 3:
        operator.api(id).put(f"users/u{id}", {"tags": ""})
    for id in 1, 2, 3:
        events.one("user.created", name=f"u{id}", node=operator.name(id), user_who_performed_action="guest")

    for name in "q2", "q3":
        for key in "queue.created", "queue.deleted":
            events.one(key, name=name, user_who_performed_action="guest")
            assert sum(len(lines(node, key, name=name)) for node in cluster) == 1
        for key in "binding.created", "binding.deleted":
            events.one(key, destination_name=name)
    events.one("queue.deleted", name="expiring")
    created = [(it["name"], it["node"]) for it in operator.api(2).get("events") if it["event"] == "user.created"]
    assert created == [(f"u{id}", operator.name(id)) for id in (3, 2, 1)]


def test_a_queue_that_does_not_confirm_holds_up_no_other_and_the_backlog_is_bounded(cluster):
    operator, rounds = Operator(cluster), 5000
    operator.expect(1, "cluster", feature_level=2)
    (leader,) = (id for id, leads in operator.nodes(1, "catalog_leader").items() if leads)
    slow = cluster.others(leader)[0]
    near, far = cluster.broker(leader), cluster.broker(slow)
    near.queue(LOCAL, name="work")
    near.queue(LOCAL, bind=EVENTS, key="channel.created", name="near")
    far.queue(LOCAL, bind=EVENTS, key="consumer.created", name="far")
    wire = near.wire()
    cluster[slow].freeze()
    for number in 2, 3:
        wire.consume("work", tag=f"first{number}")
        wire.open_channel(number)
        until(lambda count=number: near.ready("near") == count, SETTLE_S)

    for number in range(rounds):
        wire.send(spec.Basic.Consume(queue="work", consumer_tag=str(number), nowait=True, arguments={"a": "a" * 1000}))
    wire.barrier()
    cluster[slow].thaw()

    def dropped():
        return sum(json.loads(it["details"])["count"] for it in lines(cluster[leader], "audit.unpublished"))

    until(lambda: dropped() > 0 and far.ready("far") + dropped() == rounds + 2, SETTLE_S)
    assert far.ready("far") > rounds / 2
    assert [far.get("far")[1].headers["consumer_tag"] for _ in range(4)] == ["first2", "first3", "0", "1"]
    wire.open_channel(4)
    until(lambda: near.ready("near") == 4)


def test_a_cluster_with_the_first_release_takes_no_binding(released, tmp_path):  # noqa: F811
    released[1].flags = [*released[1].flags, *definitions_flags(tmp_path, SUBSCRIPTION)]
    operator = Operator(released.start(1, 2))
    with OldPeer(released, 3, called=1), OldPeer(released, 3, called=2):
        until(lambda: operator.nodes(1, "supported_feature_level") == {1: 2, 2: 2, 3: 1}, SETTLE_S)
        api = operator.api(1)
        api.refused(400, "POST", f"bindings/%2F/e/{EVENTS}/q/q", {"routing_key": "#"}, "needs feature level 2")
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="needs feature level 2"):
            released.broker(2).channel().queue_bind("q", EVENTS, "#")
        assert EVENTS in api.post("definitions", SUBSCRIPTION)["not_honoured"][0]
        assert api.get(f"exchanges/%2F/{EVENTS}/bindings/source") == []
        administrators = [it["name"] for it in api.get("users") if "administrator" in it["tags"]]
        api.refused(400, "POST", "users/bulk-delete", {"users": administrators}, "no administrator")
        assert operator.api(2).get("events")[0]["details"]["status"] == 400
