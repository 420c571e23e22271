"""Every message that the broker drops is counted and logged, and a move or a large header drops none."""

import pytest
from pika import spec

from features import QUORUM, accepted, dead_letter_to, deaths, reject
from management import message
from operating import Operator
from test_metrics import Scrape

pytestmark = pytest.mark.shardmq_only("RabbitMQ neither counts nor prevents most of these")


def test_each_reason_is_counted_for_its_queue_and_logged_once(new_site):
    site = new_site()
    queues = {
        "expired": {"x-message-ttl": 0},
        "maxlen": {"x-max-length": 0},
        "reject_publish": {"x-max-length": 0, "x-overflow": "reject-publish"},
        "dead_letter_unroutable": {"x-message-ttl": 0, "x-dead-letter-exchange": "missing"},
        "dead_letter_cycle": {"x-message-ttl": 0, **dead_letter_to("dead_letter_cycle")},
        "rejected": QUORUM,
        "delivery_limit": {**QUORUM, "x-delivery-limit": 0},
        "purged": {},
        "queue_deleted": {},
    }
    for reason, arguments in queues.items():
        site.queue(arguments, name=reason)
        for _ in range(3):
            assert accepted(site, reason, b"m") == (reason != "reject_publish")
    for _ in range(3):
        reject(site, "rejected"), reject(site, "delivery_limit", requeue=True)
    site.ch.queue_purge("purged"), site.ch.queue_delete("queue_deleted")

    for reason in queues.keys() - {"queue_deleted"}:
        site.expect(f"queues/{{v}}/{reason}", messages=0, messages_dropped=3, messages_dropped_by_reason={reason: 3})
    scrape = Scrape(site)
    totals = {sample.labels["reason"]: sample.value for sample in scrape.named("shardmq_messages_dropped_total")}
    assert totals == {**dict.fromkeys(queues, 3), "dedup_keys_full": 0, "queue_unavailable": 0, "unroutable": 0}
    samples = scrape.named("shardmq_queue_messages_dropped_total")
    by_queue = {(sample.labels["queue"], sample.labels["reason"]) for sample in samples}
    assert by_queue == {(reason, reason) for reason in queues.keys() - {"queue_deleted"}}
    name, quorum = "global_messages_dead_lettered_{}_total", {"queue_type": "rabbit_quorum_queue"}
    assert scrape.total(name.format("expired"), dead_letter_strategy="disabled") == 3
    assert scrape.total(name.format("expired"), dead_letter_strategy="at_most_once") == 6
    assert scrape.total(name.format("maxlen"), queue_type="rabbit_classic_queue") == 3
    assert [scrape.total(name.format(reason), **quorum) for reason in ("rejected", "delivery_limit")] == [3, 3]
    site.server.wait_for_log(message="dropping messages", reason="queue_deleted")
    logged = [entry["reason"] for entry in site.server.log if entry.get("message") == "dropping messages"]
    assert sorted(logged) == sorted(queues)


def test_deliveries_that_come_back_to_a_deleted_queue_are_counted(new_site, cluster):
    def delete_with_deliveries(broker, queue):
        broker.fill([queue], 4)
        wire, got = broker.hold(queue, 3)
        broker.ch.queue_delete(queue)
        wire.ack(got[0])
        wire.close_channel()

    site, operator = new_site(), Operator(cluster)
    delete_with_deliveries(site, site.queue())
    totals = {sample.labels["reason"]: sample.value for sample in Scrape(site).named("shardmq_messages_dropped_total")}
    assert totals["queue_deleted"] == 3
    delete_with_deliveries(cluster.broker(2), operator.declare(1, "q", QUORUM))
    dropped = [operator.metric(id, "shardmq_messages_dropped_total", "reason")["queue_deleted"] for id in cluster.nodes]
    assert sum(dropped) == 3


def test_unroutable_messages_are_counted_for_their_exchange(new_site):
    site = new_site()
    site.exchange("direct", name="x")
    site.publish("x", "nowhere", b"m"), site.publish("x", "nowhere", b"m")
    assert site.api.post("exchanges/{v}/x/publish", message("nowhere")) == {"routed": False}
    wire = site.wire()
    wire.publish("x", "nowhere", b"m", mandatory=True)
    wire.expect(spec.Basic.Return)
    stats, scrape = site.api.get("exchanges/{v}/x")["message_stats"], Scrape(site)
    assert (stats["drop_unroutable"], stats["return_unroutable"]) == (3, 1)
    assert scrape.total("channel_messages_unroutable_dropped_total") == 3
    assert scrape.total("channel_messages_unroutable_returned_total") == 1
    assert scrape.total("detailed_exchange_messages_unroutable_dropped_total", vhost=site.vhost, exchange="x") == 3
    assert "x" in site.server.wait_for_log(message="dropping messages", reason="unroutable")["exchange"]


def test_queue_warns_while_its_dead_letter_exchange_is_missing(site):
    site.queue({"x-dead-letter-exchange": "dlx"}, name="q")
    (warning,) = site.api.get("queues/{v}/q")["warnings"]
    assert "'dlx' does not exist" in warning
    site.exchange("fanout", name="dlx")
    assert site.api.get("queues/{v}/q")["warnings"] == []


def test_moved_or_redriven_message_takes_its_old_route_again(site):
    site.queue(name="end")
    site.queue({"x-message-ttl": 0, **dead_letter_to("end")}, name="second")
    site.queue({"x-message-ttl": 0, **dead_letter_to("second")}, name="first")
    site.publish("", "first", b"m")
    for verb, body in ("move", {"to": "first"}), ("redrive", {}), ("move", {"to": "first"}):
        site.until(lambda: site.ready("end") == 1)
        assert site.api.post(f"queues/{{v}}/end/{verb}", body)["moved"] == 1
    assert deaths(site.get("end")[1]) == [("second", "expired", 4), ("first", "expired", 3)]


def test_moved_message_in_a_true_cycle_is_still_cut(site):
    site.queue(name="outside")
    site.queue({"x-message-ttl": 0, **dead_letter_to("b")}, name="a")
    site.queue({"x-message-ttl": 0, **dead_letter_to("a")}, name="b")
    site.publish("", "outside", b"m")
    site.api.post("queues/{v}/outside/move", {"to": "a"})
    site.expect("queues/{v}/b", messages_dropped_by_reason={"dead_letter_cycle": 1})


def header_size(event):
    return 20 + len(event.raw_properties)


@pytest.mark.parametrize("frame_max", [4096, 131072])
@pytest.mark.parametrize(("room", "kept"), [(0, 0), (200, 1), (330, 2)])
def test_dead_letter_fits_the_frame_that_its_message_fitted(site, frame_max, room, kept):
    site.queue(QUORUM, name="c"), site.queue(dead_letter_to("c"), name="b"), site.queue(dead_letter_to("b"), name="a")
    wire, own = site.wire(frame_max=frame_max), {"own": "x" * (frame_max - room - 35)}
    wire.publish("", "a", b"m", headers=own)
    for queue, requeue in ("a", False), ("b", False), ("c", True), ("c", True):
        wire.flush()
        site.until(lambda queue=queue: site.ready(queue) == 1)
        got = wire.get(queue)
        assert frame_max - room <= header_size(got) <= frame_max
        assert got.properties.headers["own"] == own["own"]
        wire.send(spec.Basic.Reject(got.method.delivery_tag, requeue))
    assert [death["queue"] for death in got.properties.headers.get("x-death", [])] == ["b", "a"][:kept]
    wire.flush()
    site.until(lambda: site.ready("c") == 1)
    assert site.api.post("queues/{v}/c/redrive", {})["moved"] == 1
    assert site.ready("b") == 1


def test_request_whose_reply_address_would_not_fit_a_frame_is_refused(site):
    wire = site.wire(frame_max=4096)
    wire.consume("amq.rabbitmq.reply-to", no_ack=True)
    wire.publish("", site.queue(), b"m", headers={"own": "x" * 4035}, reply_to="amq.rabbitmq.reply-to")
    wire.expect_channel_error(406, "frame_max")
