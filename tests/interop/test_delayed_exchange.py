"""The x-delayed-message exchange holds a message for its x-delay, and then routes it."""

import itertools
import json
import subprocess
import time
from pathlib import Path

import pika
import pytest
from pika import spec

from backups import back_up, restore
from client import numbered
from cluster import SETTLE_S
from features import publish_all, reject
from management import Api, message, names
from operating import QUORUM, Operator
from storage import PERSISTENT, StoringBroker
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ needs a plugin")
DELAYED = "x-delayed-message"
SHORT_MS, HOUR_MS = 200, 3_600_000


def delayed(broker, kind="direct", name=None, durable=True, arguments=None, **options):
    arguments = {"x-delayed-type": kind, **(arguments or {})}
    return broker.exchange(DELAYED, name, durable=durable, arguments=arguments, **options)


def send(broker, exchange, body, delay=SHORT_MS, key="", headers=None, **options):
    broker.publish(exchange, key, body, headers={"x-delay": delay, **(headers or {})}, **options)


def send_all(broker, exchange, bodies, delay):
    wire = broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    for body in bodies:
        wire.publish(exchange, "", body, headers={"x-delay": delay})
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(len(bodies)))
    wire.close()


def await_bodies(broker, queue, count, seconds=SETTLE_S):
    until(lambda: broker.ready(queue) >= count, seconds)
    return broker.bodies(queue)


def test_only_a_positive_delay_holds_a_message_and_it_arrives_negated(broker):
    exchange = delayed(broker, "topic")
    queue = broker.queue(bind=exchange, key="a.*")
    send(broker, exchange, b"held", HOUR_MS, "a.b", mandatory=True)
    for delay in 0, -5, "soon", True, 400_000_000_000:
        send(broker, exchange, b"now", delay, "a.b")
        assert broker.get(queue)[1].headers == {"x-delay": delay}
    for delay in SHORT_MS, str(SHORT_MS):
        start = time.monotonic()
        send(broker, exchange, b"later", delay, "a.b", {"own": "kept"}, priority=3)
        method, properties, body = broker.get(queue)
        assert time.monotonic() - start >= SHORT_MS / 1000
        assert (method.exchange, method.routing_key, method.redelivered, body) == (exchange, "a.b", False, b"later")
        assert (properties.headers, properties.priority) == ({"x-delay": -SHORT_MS, "own": "kept"}, 3)
    assert broker.ready(queue) == 0


def test_one_write_may_mix_delays_and_equal_ones_keep_their_order(broker):
    exchange = delayed(broker, durable=False)
    queue, wire = broker.queue(QUORUM, bind=exchange), broker.wire()
    delays = dict(zip(numbered(30), itertools.cycle([HOUR_MS, SHORT_MS, SHORT_MS, 0, 0, SHORT_MS])))
    for body, delay in delays.items():
        wire.publish(exchange, "", body, headers={"x-delay": delay})
    wire.consume(queue, no_ack=True)
    got = [delivery.body for delivery in wire.deliveries(25)]
    for delay in 0, SHORT_MS:
        assert [body for body in got if delays[body] == delay] == [body for body in delays if delays[body] == delay]


@pytest.mark.parametrize("arguments", [{}, {"x-delayed-type": "none"}, {"x-delayed-type": DELAYED}])
def test_the_type_of_matching_is_required(broker, arguments):
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="406.*x-delayed-type"):
        broker.channel().exchange_declare(broker.name("exchange"), DELAYED, arguments=arguments)


def test_a_redeclaration_repeats_the_type_and_a_name_may_be_long(broker):
    exchange = delayed(broker, "headers", broker.name("exchange", 255))
    delayed(broker, "headers", exchange)
    with broker.channel_error(406) as channel:
        channel.exchange_declare(exchange, DELAYED, durable=True, arguments={"x-delayed-type": "direct"})
    queue = broker.queue()
    broker.ch.queue_bind(queue, exchange, arguments={"kind": "a"})
    for kind in "b", "a":
        send(broker, exchange, kind.encode(), 1, headers={"kind": kind})
    assert broker.get(queue)[2] == b"a"


def test_the_bindings_of_the_due_time_count_and_mandatory_returns_nothing_held(site):
    spare = site.queue(bind=site.exchange("fanout", "alternate"))
    delayed(site, name="x", arguments={"alternate-exchange": "alternate"})
    early, late = site.queue(bind="x", key="k"), site.queue()
    send(site, "x", b"m", 1500, "k")
    send(site, "x", b"stray", 1500, "other")
    site.ch.queue_unbind(early, "x", "k")
    site.ch.queue_bind(late, "x", "k")
    delayed(site, name="unbound")
    send(site, "unbound", b"dropped", mandatory=True)
    with pytest.raises(pika.exceptions.UnroutableError):
        send(site, "unbound", b"returned", 0, mandatory=True)
    assert (await_bodies(site, late, 1), await_bodies(site, spare, 1), site.ready(early)) == ([b"m"], [b"stray"], 0)
    until(lambda: site.api.get("exchanges/{v}/unbound")["message_stats"]["drop_unroutable"] == 1)


def test_in_a_graph_only_the_first_delayed_exchange_holds_and_only_its_own_copy(broker):
    source, first, second = broker.exchange("fanout"), delayed(broker, internal=True), delayed(broker)
    at_once, afterwards = broker.queue(bind=source), broker.queue(bind=second, key="copy")
    for destination, origin in (first, source), (second, first), (first, second):
        broker.ch.exchange_bind(destination, origin)
    for delay in HOUR_MS, SHORT_MS:
        send(broker, source, b"m", delay, headers={"BCC": ["copy"]})
        assert broker.ch.basic_get(at_once, auto_ack=True)[1].headers == {"x-delay": delay}
    method, properties, _ = broker.get(afterwards)
    assert (method.exchange, properties.headers) == (source, {"x-delay": -SHORT_MS})
    assert broker.ready(afterwards) == broker.ready(at_once) == 0


def test_a_dead_letter_is_held_once(broker):
    exchange = delayed(broker, "fanout")
    queue = broker.queue({"x-dead-letter-exchange": exchange}, bind=exchange)
    send(broker, "", b"m", key=queue)
    start = time.monotonic()
    for count in 1, 2:
        broker.ch.basic_reject(broker.get(queue, auto_ack=False)[0].delivery_tag, requeue=False)
        method, properties, _ = broker.get(queue, auto_ack=False)
        assert time.monotonic() - start >= SHORT_MS / 1000
        assert (properties.headers["x-delay"], properties.headers["x-death"][0]["count"]) == (-SHORT_MS, count)
        broker.ch.basic_nack(method.delivery_tag)


@pytest.mark.parametrize("has_own_key", [False, True])
def test_a_held_dead_letter_goes_by_its_cc_header_unless_it_has_its_own_key(broker, has_own_key):
    exchange, arguments = delayed(broker), {"x-dead-letter-routing-key": "own"} if has_own_key else {}
    source = broker.queue({"x-dead-letter-exchange": exchange, **arguments})
    copies = broker.queue(bind=exchange, key="copy")
    target = broker.queue({"x-dead-letter-exchange": exchange}, bind=exchange, key="own" if has_own_key else source)
    send(broker, "", b"m", 1, source, {"CC": ["copy"]})
    reject(broker, source)
    until(lambda: broker.ready(target) == 1)
    assert broker.bodies(copies) == ([] if has_own_key else [b"m"])
    reject(broker, target)
    assert await_bodies(broker, copies, 1) == [b"m"]


class Repeating(dict):
    """Headers with many other names before many of `x-delay`."""

    def items(self):
        return [("", None)] * 30_000 + [("x-delay", True)] * 6_000


@pytest.mark.no_cluster_run
def test_a_header_that_repeats_does_not_stall_the_broker(broker):
    queue = broker.queue()
    publish_all(broker, [("", queue, b"m", {"headers": Repeating(unused=0)})] * 10)
    assert broker.ready(queue) == 10


def test_a_full_queue_takes_it_and_its_time_to_live_starts_when_it_is_due(broker):
    exchange = delayed(broker, "fanout")
    full = broker.queue({"x-max-length": 1, "x-overflow": "reject-publish"}, bind=exchange)
    send_all(broker, exchange, numbered(3), 1)
    assert await_bodies(broker, full, 3) == numbered(3)
    wire = broker.wire()
    wire.consume(full, no_ack=True)
    send(broker, exchange, b"fresh", expiration=str(SHORT_MS // 2))
    assert wire.expect(spec.Basic.Deliver).body == b"fresh"


def test_a_transaction_commits_into_it_and_the_queue_holds_for_the_rest_of_its_own_delay(site):
    queue, channel = site.queue(bind=delayed(site, name="x")), site.channel()
    channel.tx_select()
    for body, after in (b"held", HOUR_MS), (b"due", 1):
        channel.basic_publish("x", "", body, pika.BasicProperties(headers={"x-delay": 1, "x-deliver-after": after}))
    channel.tx_commit()
    assert await_bodies(site, queue, 1) == [b"due"]
    site.expect("exchanges/{v}/x", messages_delayed=0)
    assert site.ch.queue_purge(queue).method.message_count == 1


def test_its_queue_is_hidden_from_clients_policies_and_limits(site):
    site.api.put("vhost-limits/{v}/max-queues", {"value": 1})
    site.policy({"max-length": 0, "expires": 1}, pattern="amq")
    queue, hidden = site.queue(bind=delayed(site, name="x")), "amq.delayed.x"
    assert site.api.post("exchanges/{v}/x/publish", message("", headers={"x-delay": HOUR_MS})) == {"routed": True}
    for use in "queue_purge", "basic_get":
        with site.channel_error(404) as channel:
            getattr(channel, use)(hidden)
    with pytest.raises(pika.exceptions.UnroutableError):
        site.publish("", hidden, b"m", mandatory=True)
    site.ch.queue_delete(hidden)
    (left_out,) = site.api.post("definitions/{v}", {"queues": [{"name": hidden}]})["not_honoured"]
    assert f"reserved name '{hidden}'" in left_out
    assert names(site.api.get("queues/{v}")) == names(site.definitions()["queues"]) == [queue]
    site.expect("exchanges/{v}/x", type=DELAYED, messages_delayed=1)


def test_the_limit_on_queues_bounds_delayed_exchanges_too(site):
    site.api.put("vhost-limits/{v}/max-queues", {"value": 1})
    for _ in range(2):
        delayed(site, name="x")
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="406.*max-queues"):
        site.channel().exchange_declare("y", DELAYED, arguments={"x-delayed-type": "direct"})
    site.ch.exchange_delete("x")
    delayed(site, name="y")


def test_definitions_explanations_and_topic_permissions_know_it(site):
    exchange = {"name": "x", "type": DELAYED, "arguments": {"x-delayed-type": "topic"}}
    binding = {"source": "x", "destination": "q", "destination_type": "queue", "routing_key": "a.*"}
    definitions = {"exchanges": [exchange], "queues": [{"name": "q"}], "bindings": [binding]}
    assert site.api.status("POST", "definitions/{v}", definitions) == 204
    assert site.definitions()["exchanges"] == [{**exchange, "durable": True, "auto_delete": False, "internal": False}]
    assert DELAYED in names(site.api.get("overview")["exchange_types"])
    route = site.api.post("exchanges/{v}/x/explain", {"routing_key": "a.b", "headers": {"x-delay": 5}})
    assert (route["queues"], route["steps"][0]["delay"]) == (["q"], 5)

    user = site.user()
    site.api.put(f"topic-permissions/{{v}}/{user}", {"exchange": "x", "write": r"^a\.own$", "read": ""})
    wire = site.wire_as(user)
    for key in "a.own", "a.other":
        wire.publish("x", key, key.encode(), headers={"x-delay": 1})
    wire.expect_channel_error(403, "a.other")
    assert await_bodies(site, "q", 1) == [b"a.own"]


def dropped_with_their_queue(api):
    lines = api.send("GET", "/metrics").text.splitlines()
    (line,) = [line for line in lines if line.startswith('shardmq_messages_dropped_total{reason="queue_deleted"')]
    return int(line.split()[-1])


def test_each_way_of_deleting_it_counts_what_it_held(new_site):
    site = new_site()
    queue = site.queue()
    deletions = [
        lambda: site.ch.exchange_delete("x"),
        lambda: site.ch.queue_unbind(queue, "x", ""),
        lambda: site.ch.queue_delete(queue),
    ]
    for count, delete in enumerate(deletions, 1):
        site.ch.queue_bind(queue, delayed(site, name="x", auto_delete=True), "")
        send(site, "x", b"m", HOUR_MS)
        site.expect("exchanges/{v}/x", messages_delayed=1)
        delete()
        assert site.api.status("GET", "exchanges/{v}/x") == 404
        until(lambda count=count: dropped_with_their_queue(site.api) == count)
    send(site, delayed(site, name="x"), b"m", HOUR_MS)
    site.disconnect()
    site.api.delete("vhosts/{v}")
    until(lambda: dropped_with_their_queue(site.api) == 4)


def test_the_commands_show_what_it_holds(managed, shardmq):
    shardmq("exchanges", "declare", "later", "--type", DELAYED, "--arg", "x-delayed-type=direct")
    send_all(managed, "later", numbered(2), HOUR_MS)
    assert [row["DELAYED"] for row in shardmq.table("exchanges") if row["NAME"] == "later"] == ["2"]
    assert "holds the message for 5 ms" in shardmq("exchanges", "explain", "later", "-H", "x-delay=5")
    metrics = Api(managed.server.http_url).send("GET", "/metrics").text
    assert 'shardmq_exchange_messages_delayed{vhost="/",exchange="later"} 2\n' in metrics


def test_held_messages_survive_even_if_transient(new_broker, ending):
    broker = new_broker()
    queue = broker.queue(bind=delayed(broker, name="x"))
    send(broker, delayed(broker, name="transient", durable=False), b"m", HOUR_MS)
    send(broker, delayed(broker, name="deleted"), b"m", HOUR_MS)
    broker.ch.exchange_delete("deleted")
    send(broker, "x", b"held", HOUR_MS)
    start = time.monotonic()
    for body in numbered(5):
        send(broker, "x", body, 1500, delivery_mode=PERSISTENT if int(body) % 2 else None)
    broker.end(ending)
    assert broker.folder.check()[0] == 0
    broker.start(shards=3)
    got = await_bodies(broker, queue, 5)
    assert (got, time.monotonic() - start >= 1.5) == (numbered(5), True)
    exchanges = Api(broker.server.http_url).get("exchanges")
    until(lambda: Api(broker.server.http_url).get("exchanges/%2F/x")["messages_delayed"] == 1)
    assert [each["name"] for each in exchanges if each["type"] == DELAYED] == ["x"]


def test_a_restored_backup_goes_on_holding(new_broker, new_server, tmp_path):
    broker = new_broker()
    queue = broker.queue(bind=delayed(broker, name="x"))
    send(broker, "x", b"held", HOUR_MS)
    send(broker, "x", b"soon", 1000, delivery_mode=PERSISTENT)
    assert back_up(broker.server, tmp_path / "backup")["queues"] == 1
    restored = StoringBroker(restore(tmp_path / "backup", new_server(shards=3)).start())
    assert await_bodies(restored, queue, 1) == [b"soon"]
    until(lambda: Api(restored.server.http_url).get("exchanges/%2F/x")["messages_delayed"] == 1)
    restored.disconnect()


def test_messages_outlast_the_leader_and_wait_for_a_queue_that_is_down(cluster):
    operator, broker = Operator(cluster), cluster.broker(1)
    delayed(broker, "fanout", "x", durable=False)
    operator.wait_until_whole()
    leader = operator.names(1, 2, 3).index(operator.expect(1, "exchanges/%2F/x", state="running")["node"]) + 1
    witness = cluster.others(leader)[0]
    queues = operator.declare(leader, "classic"), operator.declare(witness, "quorum", QUORUM)
    broker = cluster.broker(witness)
    for queue in queues:
        broker.ch.queue_bind(queue, "x")
    send(broker, "x", b"held", HOUR_MS)
    for body in numbered(10):
        send(broker, "x", body, 1500, delivery_mode=PERSISTENT)
    cluster.kill(leader)
    assert list(dict.fromkeys(await_bodies(broker, "quorum", 10))) == numbered(10)
    send(broker, "x", b"10", 1, delivery_mode=PERSISTENT)
    until(lambda: b"10" in broker.bodies("quorum"), SETTLE_S)
    assert operator.api(witness).get("exchanges/%2F/x")["messages_delayed"] > 1
    broker = cluster.start(leader).broker(leader)
    assert list(dict.fromkeys(await_bodies(broker, "classic", 11))) == numbered(11)
    operator.expect(leader, "exchanges/%2F/x", messages_delayed=1)


@pytest.mark.no_cluster_run
def test_nestjs_delays_its_work(broker):
    script = Path(__file__).parent / "node/nestjs.js"
    command = ["node", script, broker.server.url, broker.name("exchange"), broker.name()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    received = json.loads(done.stdout)
    assert sorted((each["delay"], each["header"]) for each in received) == [(0, 0), (300, -300), (900, -900)]
    assert all(each["waited"] >= each["delay"] for each in received)
