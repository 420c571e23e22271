"""Exchanges bound to exchanges; alternate, internal and auto-delete exchanges; CC and BCC."""

import pika
import pytest
from pika import spec


def with_alternate(broker, alternate, name=None):
    return broker.exchange("direct", name=name, arguments={"alternate-exchange": alternate})


def expect_unroutable(broker, exchange, key=""):
    with pytest.raises(pika.exceptions.UnroutableError):
        broker.publish(exchange, key, b"lost", mandatory=True)


def test_all_exchange_bindings_are_followed_and_give_one_copy(broker):
    source, common, own = broker.exchange("fanout"), broker.queue(), []
    for _ in range(3):
        branch = broker.exchange("fanout")
        broker.ch.exchange_bind(destination=branch, source=source)
        broker.ch.exchange_bind(destination=source, source=branch)
        broker.ch.queue_bind(common, branch)
        own.append(broker.queue(bind=branch))
    broker.publish(source, "", b"once")
    for queue in own + [common]:
        assert [(m.exchange, body) for m, _, body in broker.messages(queue)] == [(source, b"once")]


def test_auto_delete_exchange_goes_with_its_last_binding(broker):
    exchange, queue = broker.exchange("direct", auto_delete=True), broker.queue()
    assert broker.exists(exchange)
    for key in "a", "b":
        broker.ch.queue_bind(queue, exchange, key)
    broker.ch.queue_unbind(queue, exchange, "a")
    assert broker.exists(exchange)
    broker.ch.queue_unbind(queue, exchange, "b")
    assert not broker.exists(exchange)


def test_cc_and_bcc_add_routes_and_only_cc_is_shown(broker):
    exchange = broker.exchange("direct")
    queues = [broker.queue(bind=exchange, key=key) for key in ("to", "copy", "blind")]
    broker.publish(exchange, "to", b"m", headers={"CC": ["copy", "to"], "BCC": ["blind"]})
    for queue in queues:
        assert [(m.routing_key, p.headers) for m, p, _ in broker.messages(queue)] == [("to", {"CC": ["copy", "to"]})]


def test_alternate_exchange_takes_what_is_unroutable_and_satisfies_mandatory(broker):
    alternate = broker.exchange("direct")
    main = broker.exchange("direct", arguments={"alternate-exchange": alternate})
    normal, fallback = broker.queue(bind=main, key="known"), broker.queue(bind=alternate, key="stray")
    broker.ch.queue_bind(fallback, alternate, "known")
    broker.publish(main, "known", b"known", mandatory=True)
    broker.publish(main, "stray", b"stray", mandatory=True)
    with pytest.raises(pika.exceptions.UnroutableError):
        broker.publish(main, "lost", b"lost", mandatory=True)
    assert broker.bodies(normal) == [b"known"]
    assert [(m.exchange, body) for m, _, body in broker.messages(fallback)] == [(main, b"stray")]


def test_each_hop_matches_by_its_own_type_and_may_be_internal(broker):
    topic, headers = broker.exchange("topic"), broker.exchange("headers", internal=True)
    direct = broker.exchange("direct", internal=True)
    broker.ch.exchange_bind(headers, topic, "eu.*")
    broker.ch.exchange_bind(direct, headers, arguments={"paid": True})
    queue = broker.queue(bind=direct, key="eu.fr")
    broker.ch.queue_bind(queue, direct, "us.ny")
    for key, paid in ("us.ny", True), ("eu.fr", False), ("eu.de", True), ("eu.fr", True):
        broker.publish(topic, key, f"{key} {paid}", headers={"paid": paid})
    assert broker.bodies(queue) == [b"eu.fr True"]


def test_cycle_that_reaches_no_queue_is_unroutable(broker):
    one, other = broker.exchange("fanout"), broker.exchange("fanout")
    for destination, source in (one, one), (one, other), (other, one):
        broker.ch.exchange_bind(destination, source)
    expect_unroutable(broker, one)


@pytest.mark.parametrize("how", ["unbind", "delete"])
def test_route_ends_with_its_binding_or_its_destination(broker, how):
    source, destination = broker.exchange("fanout"), broker.exchange("fanout")
    queue = broker.queue(bind=destination)
    for _ in range(2):
        broker.ch.exchange_bind(destination, source)
    broker.publish(source, "", b"m", mandatory=True)
    if how == "unbind":
        broker.ch.exchange_unbind(destination, source)
    else:
        broker.ch.exchange_delete(destination)
        broker.ch.queue_bind(queue, broker.exchange("fanout", name=destination))
    expect_unroutable(broker, source)


def test_bind_needs_two_named_exchanges_and_unbind_neither(broker):
    present, missing, wire = broker.exchange("fanout"), broker.name("exchange"), broker.wire()
    for other, code in (missing, 404), ("", 403):
        for destination, source in (present, other), (other, present):
            wire.send(spec.Exchange.Bind(destination=destination, source=source))
            wire.expect_channel_error(code, other)
    broker.ch.exchange_unbind(present, missing)
    broker.ch.exchange_unbind(missing, present)


def test_only_the_source_of_a_binding_is_in_use(broker):
    source, destination = broker.exchange("fanout"), broker.exchange("fanout")
    broker.ch.exchange_bind(destination, source)
    with broker.channel_error(406) as channel:
        channel.exchange_delete(source, if_unused=True)
    broker.ch.exchange_delete(destination, if_unused=True)
    broker.ch.exchange_delete(source, if_unused=True)


def test_alternates_form_chains_and_may_be_declared_later(broker):
    last = broker.name("exchange")
    first = with_alternate(broker, with_alternate(broker, last))
    expect_unroutable(broker, first)
    queue = broker.queue(bind=broker.exchange("fanout", name=last, internal=True))
    broker.publish(first, "key", b"m", mandatory=True)
    assert [(m.exchange, m.routing_key) for m, _, _ in broker.messages(queue)] == [(first, "key")]


def test_cycle_of_alternates_is_unroutable(broker):
    first = broker.name("exchange")
    with_alternate(broker, with_alternate(broker, first), name=first)
    expect_unroutable(broker, first)


def test_alternate_is_not_used_when_a_binding_leads_to_a_dead_end(broker):
    alternate = broker.exchange("fanout")
    main, _ = with_alternate(broker, alternate), broker.queue(bind=alternate)
    broker.ch.exchange_bind(broker.exchange("fanout"), main, "key")
    expect_unroutable(broker, main, "key")


def test_inner_exchange_uses_its_alternate_though_another_branch_has_a_queue(broker):
    source, alternate = broker.exchange("fanout"), broker.exchange("fanout")
    broker.ch.exchange_bind(with_alternate(broker, alternate), source)
    queues = broker.queue(bind=source), broker.queue(bind=alternate)
    broker.publish(source, "", b"m")
    assert [broker.bodies(queue) for queue in queues] == [[b"m"], [b"m"]]


def test_redeclare_cannot_change_the_alternate(broker):
    exchange, wire = with_alternate(broker, "one"), broker.wire()
    for arguments in {"alternate-exchange": "other"}, {}:
        wire.send(spec.Exchange.Declare(exchange=exchange, type="direct", arguments=arguments))
        wire.expect_channel_error(406, "alternate-exchange")


@pytest.mark.parametrize("how", ["unbind", "delete", "cancel", "owner's death"])
def test_auto_delete_cascades_to_the_sources(broker, how):
    chain, queue, wire = [broker.exchange("fanout", auto_delete=True) for _ in range(3)], broker.name(), broker.wire()
    for destination, source in zip(chain, chain[1:]):
        broker.ch.exchange_bind(destination, source)
    wire.call(spec.Queue.Declare(queue=queue, exclusive=True, auto_delete=how == "cancel"), spec.Queue.DeclareOk)
    wire.call(spec.Queue.Bind(queue=queue, exchange=chain[0]), spec.Queue.BindOk)
    wire.consume(queue)
    if how == "unbind":
        wire.call(spec.Queue.Unbind(queue=queue, exchange=chain[0]), spec.Queue.UnbindOk)
    elif how == "delete":
        wire.send(spec.Queue.Delete(queue=queue))
        wire.flush()
    elif how == "cancel":
        wire.call(spec.Basic.Cancel(queue), spec.Basic.CancelOk)
    else:
        wire.sock.close()
    broker.until(lambda: not any(broker.exists(exchange) for exchange in chain))


def test_auto_delete_does_not_reach_the_destination(broker):
    source, destination = (broker.exchange("fanout", auto_delete=True) for _ in range(2))
    broker.ch.exchange_bind(destination, source)
    broker.ch.exchange_unbind(destination, source)
    assert (broker.exists(source), broker.exists(destination)) == (False, True)


def test_cc_and_bcc_name_queues_on_the_default_exchange_and_satisfy_mandatory(broker):
    copy, blind = broker.queue(), broker.queue()
    broker.publish("", broker.name(), b"m", mandatory=True, headers={"CC": [copy, copy, 7], "BCC": [blind]})
    assert broker.bodies(copy) == broker.bodies(blind) == [b"m"]


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_cc_and_bcc_must_be_arrays(broker, header):
    queue, wire = broker.queue(), broker.wire()
    wire.publish("", queue, b"m", headers={header: queue})
    wire.expect_channel_error(406, header)
