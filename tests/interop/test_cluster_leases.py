"""A node routes by its bindings only while it has a lease on its catalog, which no answered change is missing from."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pika import spec

from accounts import password_of, user
from bad_disks import disks_that_can_hang, expect_late
from client import numbered
from cluster import LOCAL, SETTLE_S
from features import QUORUM, confirming, reject
from management import EVERYTHING, message
from operating import Operator
from waiting import until

REPLY_TO = "amq.rabbitmq.reply-to"
NO_LEASE = "no lease"


@pytest.fixture
def hanging(new_cluster, tmp_path):
    """A cluster, and for each node a file that makes its syncs hang while it exists."""
    cluster = new_cluster()
    with disks_that_can_hang(cluster, tmp_path) as flags:
        yield cluster.start(), flags


def catalog_leader(cluster, id=1):
    return until(lambda: [it for it, leads in Operator(cluster).nodes(id, "catalog_leader").items() if leads])[0]


def is_ready(cluster, id):
    return Operator(cluster).check(id, "ready-to-serve-clients")[0] == 200


def has_exchange(broker, name):
    wire = broker.wire()
    wire.send(spec.Exchange.Declare(exchange=name, passive=True))
    return wire.next().is_a(spec.Exchange.DeclareOk)


def expect_bodies(broker, queue, bodies):
    until(lambda: broker.ready(queue) >= len(bodies), SETTLE_S)
    assert sorted(broker.bodies(queue)) == sorted(bodies)


def test_a_node_whose_disk_hangs_confirms_nothing_by_old_bindings(hanging):
    cluster, flags = hanging
    leader = catalog_leader(cluster)
    stale = cluster.others(leader)[0]
    broker, publisher = cluster.broker(leader), cluster.broker(stale).confirming_wire()
    old = broker.queue(LOCAL, bind="amq.fanout")
    flags[stale].touch()
    new = broker.queue(LOCAL, bind="amq.fanout")

    status, answer = Operator(cluster).check(stale, "ready-to-serve-clients")
    assert status == 503 and NO_LEASE in answer["reason"]
    for body in numbered(10):
        publisher.publish("amq.fanout", "", body)
    assert NO_LEASE in publisher.expect(spec.Connection.Blocked).method.reason
    publisher.expect_silence()

    flags[stale].unlink()
    expect_late(publisher, spec.Connection.Unblocked)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in publisher.confirms(10))
    for queue in old, new:
        broker.expect_bodies(queue, numbered(10))
    until(lambda: is_ready(cluster, stale), SETTLE_S)


def test_the_others_replace_a_leader_whose_disk_hangs(hanging):
    cluster, flags = hanging
    stale = catalog_leader(cluster)
    one, other = cluster.others(stale)
    broker, publisher = cluster.broker(one), confirming(cluster.broker(stale))
    flags[stale].touch()
    queue = broker.queue(LOCAL, bind="amq.fanout")

    assert catalog_leader(cluster, one) != stale
    assert not is_ready(cluster, stale)
    publisher.publish("amq.fanout", "", b"held")
    publisher.expect_silence()
    cluster.broker(other).publish("amq.fanout", "", b"at once")
    flags[stale].unlink()
    expect_late(publisher, spec.Basic.Ack)
    broker.expect_bodies(queue, [b"at once", b"held"])


def test_a_publish_that_waits_for_a_lease_outlasts_an_alarm_and_its_client(hanging):
    cluster, flags = hanging
    leader, operator = catalog_leader(cluster), Operator(cluster)
    stale, full = cluster.others(leader)
    broker, publisher = cluster.broker(leader), cluster.broker(stale).wire(handshake=False)
    publisher.log_in(capabilities=["connection.blocked"])
    publisher.tune_and_open()
    flags[stale].touch()
    queue = broker.queue(LOCAL, bind="amq.fanout")
    publisher.publish("amq.fanout", "", b"held")
    publisher.expect(spec.Connection.Blocked)

    cluster[full].flags = "--disk-free-min", "1000PiB"
    cluster.restart(full)
    until(lambda: operator.check(stale, "alarms")[0] == 503, SETTLE_S)
    publisher.sock.close()
    cluster[stale].wait_for_log(message="client disconnected without closing its connection")
    flags[stale].unlink()
    expect_bodies(broker, queue, [b"held"])
    assert operator.check(stale, "alarms")[0] == 503


@pytest.mark.parametrize("mode", ["plain", "confirms", "transaction"])
def test_a_client_that_goes_while_its_publish_waits_keeps_no_delivery(new_cluster, mode):
    cluster = new_cluster(proxied=True).start()
    home = cluster.broker(3)
    jobs, results, worker = home.queue(LOCAL), home.queue(LOCAL, bind="amq.fanout"), home.wire()
    if mode == "confirms":
        worker.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    elif mode == "transaction":
        worker.call(spec.Tx.Select(), spec.Tx.SelectOk)
    home.store([jobs], [b"first", b"second"])
    worker.consume(jobs, exclusive=True)
    deliveries = worker.deliveries(2)
    cluster.partition(3)
    # The answer to a change waits until the node's lease has run out.
    cluster.broker(1).queue(LOCAL)
    for delivery in deliveries:
        worker.publish("amq.fanout", "", delivery.body)
        worker.ack(delivery)
    if mode == "transaction":
        worker.send(spec.Tx.Commit())
    worker.flush()
    worker.sock.close()

    until(lambda: home.consumers(jobs) == 0, SETTLE_S)
    home.store([jobs], [b"later"])
    successor = home.wire()
    successor.consume(jobs, exclusive=True, no_ack=True)
    taken = [(it.body, it.method.redelivered) for it in successor.deliveries(3)]
    assert taken == [(b"first", True), (b"second", True), (b"later", False)]

    cluster.heal()
    until(lambda: is_ready(cluster, 3), SETTLE_S)
    home.publish("amq.fanout", "", b"last")
    expect_bodies(home, results, [b"last"] if mode == "transaction" else [b"first", b"second", b"last"])


def test_a_node_that_is_cut_off_holds_all_that_needs_bindings(new_cluster):
    cluster = new_cluster(proxied=True).start()
    home, away, operator = cluster.broker(3), cluster.broker(1), Operator(cluster)
    own, source, plain = (home.queue({**LOCAL, **it}) for it in ({}, {"x-dead-letter-exchange": "amq.fanout"}, {}))
    full = home.queue(
        {**LOCAL, "x-dead-letter-exchange": "amq.fanout", "x-max-length": 0, "x-overflow": "reject-publish-dlx"}
    )
    home.store([source], [b"rejected"])
    home.store([plain], [b"rejected before its policy"])
    requester, responder = home.wire(), confirming(home)
    requester.consume(REPLY_TO, no_ack=True)
    requester.publish("", own, b"request", reply_to=REPLY_TO)
    requester.barrier()
    reply_to = home.get(own)[1].reply_to

    cluster.partition(3, how="stall")
    new = away.queue(LOCAL, bind="amq.fanout")
    policy = {"pattern": f"^{plain}$", "definition": {"dead-letter-exchange": "amq.fanout"}}
    operator.api(1).put("policies/%2F/late", policy)
    assert not is_ready(cluster, 3)

    home.publish("", own, b"goes on")
    responder.publish("", reply_to, b"reply")
    responder.expect(spec.Basic.Ack)
    assert requester.expect(spec.Basic.Deliver).body == b"reply"
    responder.publish("", f"{REPLY_TO}.unknown", b"reply")
    responder.expect(spec.Basic.Nack)
    responder.publish("", full, b"refused")
    responder.expect(spec.Basic.Nack)
    reject(home, source)
    reject(home, plain)

    unconfirmed = {b"by binding": ("amq.fanout", ""), b"by name": ("", new), b"by copy": ("", own)}
    for body, (exchange, key) in unconfirmed.items():
        wire = home.wire()
        wire.publish(exchange, key, body, headers={"CC": [new]} if key == own else None)
        wire.flush()
        wire.sock.close()
    confirmed, transaction = confirming(home), home.wire()
    transaction.call(spec.Tx.Select(), spec.Tx.SelectOk)
    transaction.publish("amq.fanout", "", b"rolled back")
    transaction.send(spec.Tx.Commit())
    transaction.flush()
    confirmed.publish("amq.fanout", "", b"nacked" * 100_000)
    confirmed.publish("amq.fanout", "", b"nacked too")
    confirmed.publish("", own, b"behind the nack")
    with ThreadPoolExecutor() as pool:
        refusals = [
            pool.submit(operator.api(3).refused, 503, "POST", path, body, NO_LEASE)
            for path, body in [
                ("exchanges/{v}/amq.fanout/publish", message("")),
                (f"queues/{{v}}/{own}/move", {"to": plain}),
            ]
        ]
        assert operator.api(3).post("exchanges/{v}/amq.default/publish", message(own, "by HTTP")) == {"routed": True}
        confirmed.sock.settimeout(SETTLE_S)
        assert expect_late(confirmed, spec.Basic.Nack).method.delivery_tag == 1
        assert expect_late(confirmed, spec.Basic.Nack).method.delivery_tag == 2
        assert confirmed.expect(spec.Basic.Ack).method.delivery_tag == 3
        close = expect_late(transaction, spec.Channel.Close).method
        assert close.reply_code == 406 and NO_LEASE in close.reply_text
        for refusal in refusals:
            refusal.result()

    cluster.heal()
    expect_bodies(away, new, [*unconfirmed, b"refused", b"rejected", b"rejected before its policy"])
    expect_bodies(home, own, [b"goes on", b"by HTTP", b"behind the nack", b"by copy"])


def test_a_held_publish_needs_the_access_of_the_time_when_it_goes_on(new_cluster):
    cluster = new_cluster(proxied=True).start()
    api, home = Operator(cluster).api(1), cluster.broker(3)
    queue = cluster.broker(1).queue({**QUORUM, **LOCAL}, bind="amq.fanout")
    wires = {}
    for name in "deleted", "narrowed", "allowed":
        api.put(f"users/{name}", user(name))
        api.put(f"permissions/%2F/{name}", EVERYTHING)
        wires[name] = home.wire(handshake=False)
        wires[name].log_in(response=f"\0{name}\0{password_of(name)}")
        wires[name].tune_and_open()
    cluster.partition(3)
    api.delete("users/deleted")
    api.put("permissions/%2F/narrowed", {**EVERYTHING, "write": "^$"})
    for name, wire in wires.items():
        wire.publish("amq.fanout", "", name.encode())
        wire.expect_silence()

    cluster.heal()
    assert expect_late(wires["deleted"], spec.Connection.Close).method.reply_code == 320
    assert expect_late(wires["narrowed"], spec.Channel.Close).method.reply_code == 403
    home.publish("amq.fanout", "", b"last")
    expect_bodies(home, queue, [b"allowed", b"last"])


def test_a_second_declaration_waits_for_the_leases_as_the_first_does(new_cluster):
    cluster = new_cluster(proxied=True).start()
    leader = catalog_leader(cluster)
    stale = cluster.others(leader)[0]
    broker, publisher = cluster.broker(leader), confirming(cluster.broker(stale))
    cluster.partition(stale, how="stall")
    first, name = broker.wire(), broker.name()
    first.send(spec.Queue.Declare(queue=name, durable=True, arguments=LOCAL))
    first.flush()
    until(lambda: broker.exists(name), SETTLE_S)
    broker.queue(LOCAL, name=name)

    publisher.publish("", name, b"kept")
    publisher.expect_silence()
    cluster.heal()
    expect_late(publisher, spec.Basic.Ack)
    broker.expect_bodies(name, [b"kept"])


def test_a_second_declaration_of_an_exchange_waits_too(new_cluster):
    cluster = new_cluster(proxied=True).start()
    leader = catalog_leader(cluster)
    stale = cluster.others(leader)[0]
    broker, publisher = cluster.broker(leader), confirming(cluster.broker(stale))
    queue = broker.queue(LOCAL, bind="amq.fanout")
    first, second = broker.wire(), broker.wire()
    declare = spec.Exchange.Declare(exchange="new", type="direct", arguments={"alternate-exchange": "amq.fanout"})
    cluster.partition(stale, how="stall")
    first.send(declare)
    first.flush()
    until(lambda: has_exchange(broker, "new"), SETTLE_S)
    second.send(declare)
    expect_late(second, spec.Exchange.DeclareOk)

    publisher.publish("new", "", b"kept")
    publisher.expect_silence()
    cluster.heal()
    expect_late(publisher, spec.Basic.Ack)
    broker.expect_bodies(queue, [b"kept"])


def test_leases_and_changes_pass_a_backlog_of_messages_on_a_link(new_cluster):
    cluster = new_cluster(proxied=True).start()
    leader = catalog_leader(cluster)
    behind = cluster.others(leader)[0]
    broker, other = cluster.broker(leader), cluster.broker(behind)
    queues = [broker.queue({**QUORUM, **LOCAL}) for _ in range(8)]
    for queue in queues:
        cluster.wait_until_replicated(queue)
    cluster.sever(leader, behind, how="stall")
    for queue in queues:
        broker.store([queue], [bytes(1 << 20)] * 4)
    broker.exchange("direct", "new")

    # The link now carries half of the backlog, which is more than its sockets held.
    allowance, released = 16 << 20, threading.Event()

    def carry_half(data):
        nonlocal allowance
        allowance -= len(data)
        if allowance < 0:
            released.wait()
        return data

    for pair in (leader, behind), (behind, leader):
        cluster.proxies[pair].alter = carry_half
    cluster.open_proxies()
    try:
        until(lambda: has_exchange(other, "new"), SETTLE_S)
    finally:
        released.set()


def test_a_removed_node_confirms_nothing_by_old_bindings(new_cluster):
    cluster = new_cluster(proxied=True).start()
    operator, publisher = Operator(cluster), confirming(cluster.broker(3))
    cluster.partition(3, how="stall")
    operator.commands(1).run("cluster", "remove", "3", "--yes")
    cluster.broker(1).queue(LOCAL, bind="amq.fanout")
    publisher.publish("amq.fanout", "", b"would be unroutable there")
    publisher.expect_silence(1)
    assert not is_ready(cluster, 3)
    cluster.kill(3)
