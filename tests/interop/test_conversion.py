"""`shardmq queues convert` makes a durable classic queue a quorum queue, while its clients go on."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from pika import spec

from backups import RetryLoop, back_up, restore
from client import numbered
from cluster import LOCAL, SETTLE_S
from features import QUORUM
from ledger import PROGRESS, Consumer, Publisher, parse
from manage import Commands
from management import Api
from storage import LITTLE_MEMORY, PERSISTENT, TRANSIENT, StoringBroker, bulky, flip_byte
from test_cluster_recovery import recover, run_alone
from waiting import until

TO_QUORUM = {"to": "quorum"}
CLASSIC = {"x-queue-type": "classic"}
SINGLE = {"x-single-active-consumer": True}
NO_ROOM = "--disk-free-min", "1000000GiB"


def convert(server, queue, *flags, **options):
    return Commands(server.http_url).run("queues", "convert", queue, "--to", "quorum", *flags, **options)


def convert_by_api(api, queue):
    until(lambda: api.post(f"queues/{{v}}/{queue}/convert", TO_QUORUM)["done"])


class Load:
    """A publisher in confirm mode and a consumer on each server. Nobody reads the `archives` until the end."""

    def __init__(self, servers, busy, archives):
        self.busy, self.archives = busy, archives
        self.publishers = [Publisher(server, busy + archives, serial) for serial, server in enumerate(servers)]
        self.consumers = [Consumer(server, busy) for server in servers]
        self.clients = self.publishers + self.consumers

    def __enter__(self):
        for client in self.clients:
            client.start()
        self.progress()
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.stop()

    def wait(self, condition):
        until(lambda: condition() or any(client.failure for client in self.clients), SETTLE_S)
        assert [client.failure for client in self.clients if client.failure] == []

    def progress(self):
        for client in [client for client in self.clients if not client.doomed]:
            goals = [count + PROGRESS for count in client.counts()]
            self.wait(lambda client=client, goals=goals: all(map(int.__ge__, client.counts(), goals)))

    def confirmed(self, queue):
        return {(publisher.serial, number) for publisher in self.publishers for number in publisher.confirmed[queue]}

    def delivered(self, queue):
        return [delivery for consumer in self.consumers for delivery in list(consumer.received[queue])]

    def check_nothing_came_twice(self):
        for queue in self.busy:
            assert [message for message, redelivered in self.delivered(queue) if redelivered] == []

    def settle(self, reader):
        for publisher in self.publishers:
            publisher.due = float("inf")
        self.wait(lambda: not any(it.unconfirmed for it in self.publishers if not it.doomed))
        assert [it.nacked for it in self.publishers if it.nacked and not it.doomed] == []
        for queue in self.busy:
            self.wait(lambda queue=queue: self.confirmed(queue) <= {message for message, _ in self.delivered(queue)})
            firsts = Counter(message for message, redelivered in self.delivered(queue) if not redelivered)
            assert set(firsts.values()) == {1}
        for queue in self.archives:
            count, wire = reader.ready(queue), reader.wire()
            wire.consume(queue, no_ack=True)
            stored = [parse(event.body) for event in wire.deliveries(count)]
            assert self.confirmed(queue) <= set(stored)
            for publisher in self.publishers:
                numbers = [number for serial, number in stored if serial == publisher.serial]
                assert numbers == sorted(set(numbers))


def test_a_broker_converts_queues_under_confirmed_load(new_broker):
    broker = new_broker(shards=4)
    broker.server.id = 0
    busy, archives = ([broker.queue() for _ in range(2)] for _ in range(2))
    with Load([broker.server] * 2, busy, archives) as load:
        for queue in busy + archives:
            assert "to a quorum queue with 1 replica" in convert(broker.server, queue).stdout
        load.progress()
        load.settle(broker)
        load.check_nothing_came_twice()
    assert {queue["type"] for queue in Api(broker.server.http_url).get("queues")} == {"quorum"}
    assert "is a quorum queue already" in convert(broker.server, busy[0]).stdout


def test_transient_messages_are_stored_wherever_they_were(new_broker):
    broker = new_broker(*LITTLE_MEMORY)
    queue, bodies = broker.queue(), bulky(400)
    broker.store([queue], bodies[:1])
    broker.store([queue], bodies[1:200], TRANSIENT)  # these spill
    wire = broker.confirming_wire()
    for number, body in enumerate(bodies[200:]):  # these share their segments with persistent ones
        wire.publish("", queue, body, delivery_mode=PERSISTENT if number % 2 else TRANSIENT)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(200))
    until(lambda: broker.folder.files("spill/*") and broker.folder.files("segments/*"))
    holder, held = broker.hold(queue, 3)
    holder.ack(held[1])
    holder.barrier()

    convert(broker.server, queue)
    until(lambda: not broker.folder.files("spill/*"))
    broker.end("kill")
    assert broker.folder.check()[0] == 0
    broker.start(shards=3)
    first, second = (broker.get(queue) for _ in range(2))
    assert [(body, method.redelivered) for method, _, body in (first, second)] == [(bodies[0], True), (bodies[2], True)]
    assert second[1].delivery_mode == TRANSIENT
    broker.expect_bodies(queue, bodies[3:])


def test_clients_declare_it_either_way_after_a_restart_and_an_import(new_broker):
    broker, other = new_broker(), new_broker(shards=1)
    arguments = {"x-max-length": 10}
    queue = broker.queue(arguments, bind="amq.direct", key="k")
    api = Api(broker.server.http_url)
    before = api.get("definitions")
    convert_by_api(api, queue)
    api.post("definitions", before)
    Api(other.server.http_url).post("definitions", api.get("definitions"))
    broker.restart("kill")
    for each in broker, other:
        for queue_type in {}, CLASSIC, QUORUM:
            each.queue({**arguments, **queue_type}, name=queue)
        each.publish("amq.direct", "k", b"bound")
        assert each.bodies(queue) == [b"bound"]
        shown = Api(each.server.http_url).get(f"queues/%2F/{queue}")
        assert (shown["type"], shown["delivery_limit"]) == ("quorum", "unlimited")
        with each.channel_error(406):
            each.queue({"x-max-length": 11}, name=queue)


@pytest.mark.shardmq_only
def test_it_keeps_its_order_and_has_no_default_delivery_limit(site):
    plain, ranked = site.queue(name="plain"), site.queue({"x-max-priority": 9}, name="ranked")
    for queue in plain, ranked:
        site.publish("", queue, b"0", priority=1)
        site.publish("", queue, b"1", priority=7)
        convert_by_api(site.api, queue)
        site.publish("", queue, b"2", priority=9)
    for _ in range(25):
        method, _, body = site.get(plain, auto_ack=False)
        assert body == b"0"
        site.ch.basic_nack(method.delivery_tag, requeue=True)
    assert site.bodies(plain) == [b"0", b"1", b"2"]
    assert site.bodies(ranked) == [b"2", b"1", b"0"]


@pytest.mark.parametrize(
    ("kind", "definition", "apply_to", "words"),
    [
        ("policies", {"max-length": 5}, "classic_queues", ["policy would go from 'p' to none", "max-length from 5"]),
        ("policies", {"message-ttl": 5, "queue-mode": "lazy"}, "queues", ["message-ttl from 5 to unset"]),
        ("operator-policies", {"delivery-limit": 3}, "queues", ["operator policy", "delivery-limit from unset to 3"]),
    ],
)
@pytest.mark.shardmq_only
def test_a_change_of_policy_is_refused_and_named(site, kind, definition, apply_to, words):
    site.queue(name="q")
    site.policy(definition, kind=kind, apply_to=apply_to)
    site.api.refused(400, "POST", "queues/{v}/q/convert", TO_QUORUM, *words)
    assert site.api.get("queues/{v}/q")["type"] == "classic"


@pytest.mark.shardmq_only
def test_it_takes_a_policy_with_the_same_settings(site):
    site.queue({"x-overflow": "drop-head"}, name="q")
    for queue_type in "classic", "quorum":
        site.policy({"max-length": 2, "overflow": "reject-publish"}, name=queue_type, apply_to=f"{queue_type}_queues")
    convert_by_api(site.api, "q")
    assert site.api.get("queues/{v}/q")["policy"] == "quorum"
    site.fill(["q"], 3)
    assert site.bodies("q") == numbered(3)[1:]  # its own argument still comes before the policy


@pytest.mark.shardmq_only
def test_what_cannot_be_converted_is_refused(site):
    site.ch.queue_declare("transient")
    site.ch.queue_declare("exclusive", durable=True, exclusive=True)
    site.ch.queue_declare("auto-delete", durable=True, auto_delete=True)
    for name in "transient", "exclusive", "auto-delete":
        site.api.refused(400, "POST", f"queues/{{v}}/{name}/convert", TO_QUORUM, f"it is {name}")
    generated = site.ch.queue_declare("", durable=True).method.queue
    site.api.refused(400, "POST", f"queues/{{v}}/{generated}/convert", TO_QUORUM, "server-named")
    site.queue(name="q")
    site.api.refused(400, "POST", "queues/{v}/q/convert", {"to": "stream"}, "only to quorum")
    site.api.refused(404, "POST", "queues/{v}/missing/convert", TO_QUORUM)
    outsider = site.api_for(site.user("management", permissions={"configure": "^other$"}))
    outsider.refused(401, "POST", "queues/{v}/q/convert", TO_QUORUM)
    assert site.api.get("queues/{v}/q")["type"] == "classic"
    convert_by_api(
        site.api_for(site.user("management", permissions={"configure": "^q$", "read": "", "write": ""})), "q"
    )


def test_a_cluster_converts_under_load_and_then_does_without_the_old_node(new_cluster):
    cluster = new_cluster(shards=(3, 2, 1)).start()
    host = cluster.broker(1)
    busy, archives = ([host.queue(LOCAL) for _ in range(2)] for _ in range(2))
    backlog, bodies = host.queue(LOCAL), bulky(100)
    host.store([backlog], bodies, TRANSIENT)
    with Load(list(cluster), busy, archives) as load:
        for number, queue in enumerate([*busy, *archives, backlog]):
            assert "with 3 replicas" in convert(cluster[number % 3 + 1], queue).stdout
        load.progress()
        load.check_nothing_came_twice()
        for client in load.clients:
            client.doomed = client.node == 1
        cluster.kill(1)
        load.progress()
        survivor = cluster.broker(2)
        load.settle(survivor)
    Api(cluster[2].http_url).delete("cluster/nodes/1")
    survivor.queue(name=backlog)
    survivor.expect_bodies(backlog, bodies)


def test_consumers_in_a_cluster_keep_their_deliveries_prefetch_and_turn(cluster):
    host, other = cluster.broker(1), cluster.broker(2)
    shared, single = host.queue(LOCAL), host.queue({**LOCAL, **SINGLE})
    host.store([shared, single], numbered(10))
    own, remote, pooled, active, standing_by = host.wire(), other.wire(), host.wire(), host.wire(), other.wire()
    held = {}
    for wire, queue in (own, shared), (remote, shared), (pooled, shared), (active, single):
        wire.qos(2, global_qos=wire is pooled)
        wire.consume(queue)
        held[wire] = wire.deliveries(2)
    standing_by.consume(single, arguments={"x-priority": 5})
    transaction = host.wire()
    transaction.call(spec.Tx.Select(), spec.Tx.SelectOk)
    transaction.publish("", shared, b"committed later")
    transaction.ack(transaction.get(shared))
    transaction.barrier()

    for queue in shared, single:
        convert(cluster[3], queue)
    transaction.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    assert (host.ready(shared), host.ready(single)) == (4, 8)
    for wire, body in (own, 7), (remote, 8), (pooled, 9), (active, 2):
        wire.ack(held[wire][0])
        (delivery,) = wire.deliveries(1)
        assert (delivery.body, delivery.method.redelivered) == (numbered(10)[body], False)
    assert (host.ready(shared), host.ready(single)) == (1, 7)
    active.close()
    assert [event.body for event in standing_by.deliveries(9)] == numbered(10)[1:]

    for wire in own, remote, pooled:
        wire.close()
    until(lambda: host.ready(shared) == 7)
    host.store([shared], [b"last"])  # its confirm follows the commit of the acknowledgements
    cluster.kill(1)
    assert other.bodies(shared) == [numbered(10)[n] for n in (1, 3, 5, 7, 8, 9)] + [b"committed later", b"last"]


def test_dead_letters_and_moves_go_on_between_queues_that_are_being_converted(new_cluster):
    cluster = new_cluster(shards=(3, 2, 1)).start()
    host, api = cluster.broker(1), Api(cluster[1].http_url)
    source, target, bodies = host.queue(LOCAL), host.queue(LOCAL), numbered(5000)
    host.store([source], bodies, TRANSIENT)
    with ThreadPoolExecutor() as threads:
        move = threads.submit(api.post, f"queues/%2F/{source}/move", {"to": target})
        until(lambda: host.ready(target))
        list(threads.map(convert_by_api, [api] * 2, [source, target]))
    assert move.result()["moved"] == len(bodies)
    with RetryLoop([host] * 3, [LOCAL] * 3, 200) as loop:
        for queue in "wait1", "work", "wait2":
            loop.await_round()
            convert_by_api(api, queue)
        loop.await_round()
    loop.wire.close()
    assert loop.restored_bodies(host) == loop.bodies
    cluster.kill(1)
    cluster.broker(2).expect_bodies(target, bodies)


def test_the_first_nodes_clients_go_on_after_its_replica_has_left(cluster):
    host, api = cluster.broker(1), Api(cluster[1].http_url)
    queue, bodies, wire = host.queue(LOCAL), numbered(3), host.wire()
    host.store([queue], bodies)
    wire.qos(2)
    wire.consume(queue)
    earlier = wire.deliveries(2)
    convert_by_api(api, queue)
    node = api.get(f"queues/%2F/{queue}")["node"]
    assert api.status("DELETE", f"queues/quorum/%2F/{queue}/replicas/delete", {"node": node}) in (202, 204)
    again = wire.deliveries(2)
    assert [(event.body, event.method.redelivered) for event in again] == [(body, True) for body in bodies[:2]]
    until(lambda: node not in api.get(f"queues/%2F/{queue}")["members"], SETTLE_S)
    # As after any change of leader, an earlier delivery settles nothing.
    wire.ack(earlier[0])
    wire.ack(again[1])
    assert [event.body for event in wire.deliveries(1)] == bodies[2:]
    wire.close()
    until(lambda: host.ready(queue) == 2)
    assert host.bodies(queue) == [bodies[0], bodies[2]]


def test_a_conversion_names_the_node_that_it_waits_for(cluster):
    here, away = cluster.broker(1).queue(LOCAL), cluster.broker(3).queue(LOCAL)
    cluster.kill(3)
    assert "its node is down" in convert(cluster[1], away, status=1).stderr
    assert "waits for shardmq-3" in convert(cluster[2], here, "--timeout", "6s", status=3).stderr
    cluster[3].flags = NO_ROOM
    cluster.start(3)
    until(lambda: "disk" in convert(cluster[1], away, status=1).stderr)
    error = convert(cluster[2], here, "--timeout", "2s", status=3).stderr
    assert "it has 2 of 3 replicas, and waits for shardmq-3" in error
    cluster[3].flags = ()
    cluster.restart(3)
    convert(cluster[2], here)
    cluster.wait_until_replicated(here)


def test_a_node_that_is_repaired_before_the_others_have_copies_keeps_the_intact_messages(new_cluster):
    cluster, bodies = new_cluster(), bulky(3)
    cluster[2].flags = cluster[3].flags = NO_ROOM
    host = cluster.start().broker(1)
    queue = host.queue(LOCAL)
    host.store([queue], bodies)
    until(lambda: Api(cluster[1].http_url).post(f"queues/%2F/{queue}/convert", TO_QUORUM)["stored"])
    cluster.stop()
    path, at = cluster[1].folder.find("journal/*", bodies[1])
    flip_byte(path, at + 1000)
    assert cluster[1].folder.check("--repair")[0] == 0
    cluster[2].flags = cluster[3].flags = ()
    cluster.start().wait_until_replicated(queue)
    cluster.kill(1)
    cluster.broker(2).expect_bodies(queue, [bodies[0], bodies[2]])


def test_a_running_node_is_removed_without_its_queue_once_that_is_converted(cluster):
    host, other, commands = cluster.broker(1), cluster.broker(2), Commands(cluster[2].http_url)
    queue, bodies = host.queue({**LOCAL, "x-max-priority": 2}, bind="amq.direct", key="k"), numbered(6)
    host.store([queue], bodies, TRANSIENT)
    host.hold(queue, 2)
    refusal = commands.run("cluster", "remove", "1", "--yes", status=1).stderr
    assert queue in refusal and "queues convert" in refusal

    # The removal does not wait for the conversion's replicas.
    Api(cluster[2].http_url).post(f"queues/%2F/{queue}/convert", TO_QUORUM)
    commands.run("cluster", "remove", "1", "--yes")
    assert cluster[1].wait() > 0
    other.publish("amq.direct", "k", b"urgent", priority=2)
    until(lambda: other.ready(queue) == 7)
    assert other.bodies(queue) == [b"urgent", *bodies]


def test_a_conversion_survives_a_backup_and_the_recovery_of_another_node(cluster, new_server, tmp_path):
    host = cluster.broker(1)
    queue = host.queue(LOCAL)
    host.store([queue], numbered(5), TRANSIENT)
    convert(cluster[3], queue)
    back_up(cluster[2], tmp_path / "backup")
    cluster.kill()
    recover(cluster[2])
    for broker in run_alone(cluster[2]), StoringBroker(restore(tmp_path / "backup", new_server()).start()):
        for queue_type in CLASSIC, QUORUM:
            broker.queue(queue_type, name=queue)
        assert broker.bodies(queue) == numbered(5)
        broker.disconnect()
