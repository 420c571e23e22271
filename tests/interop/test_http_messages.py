"""Publishing and getting messages over HTTP."""

import base64

import pytest

from client import numbered
from features import dead_letter_to, deaths
from management import TAKE, message, pick

PUBLISH, GET = "exchanges/{v}/amq.default/publish", "queues/{v}/q/get"
PROPERTIES = {
    "content_type": "text/plain",
    "content_encoding": "utf-8",
    "headers": {"text": "é", "number": -(2**40), "flag": True, "list": [1, "a"], "table": {"a": 1}},
    "delivery_mode": 2,
    "priority": 3,
    "correlation_id": "c",
    "reply_to": "r",
    "expiration": "600000",
    "message_id": "i",
    "timestamp": 1700000000,
    "type": "t",
    "app_id": "a",
}


@pytest.fixture
def api(site):
    site.queue(name="q")
    return site.api


def test_published_properties_reach_an_amqp_client(site, api):
    assert api.post(PUBLISH, message("q", "grüße", **PROPERTIES)) == {"routed": True}
    _, properties, body = site.get("q")
    assert (body.decode(), {name: getattr(properties, name) for name in PROPERTIES}) == ("grüße", PROPERTIES)


def test_get_shows_what_an_amqp_client_published(site, api):
    site.ch.queue_bind("q", "amq.direct", "k")
    for _ in range(2):
        site.publish("amq.direct", "k", "grüße".encode(), **PROPERTIES)
    assert api.post(GET, TAKE) == [
        {
            "payload": "grüße",
            "payload_encoding": "string",
            "payload_bytes": 7,
            "exchange": "amq.direct",
            "routing_key": "k",
            "redelivered": False,
            "message_count": 1,
            "properties": PROPERTIES,
        }
    ]


def test_bytes_that_are_not_text_travel_as_base64(site, api):
    encoded = base64.b64encode(bytes(range(256))).decode()
    for _ in range(2):
        api.post(PUBLISH, {**message("q", encoded), "payload_encoding": "base64"})
    assert site.get("q")[2] == bytes(range(256))
    assert pick(api.post(GET, TAKE)[0], "payload", "payload_encoding") == (encoded, "base64")


def test_encoding_and_truncation_can_be_chosen(site, api):
    site.store(["q"], [b"abcdef"] * 2)
    assert api.post(GET, {**TAKE, "encoding": "base64"})[0]["payload"] == "YWJjZGVm"
    assert pick(api.post(GET, {**TAKE, "truncate": 2})[0], "payload", "payload_bytes") == ("ab", 6)


def test_numbers_may_come_as_the_strings_that_forms_send(site, api):
    site.fill(["q"], 3)
    assert len(api.post(GET, {**TAKE, "count": "2", "truncate": "50000"})) == 2


@pytest.mark.parametrize(
    "ackmode, left, dead",
    [("ack_requeue_true", 0, 0), ("reject_requeue_true", 0, 0), ("ack_requeue_false", 3, 0)]
    + [("reject_requeue_false", 3, 3)],
)
def test_ackmode_decides_what_becomes_of_the_messages(site, ackmode, left, dead):
    site.fill([site.queue(dead_letter_to(site.queue(name="dead")), name="q")], 5)
    got = site.api.post(GET, {**TAKE, "count": 3, "ackmode": ackmode})
    assert [pick(each, "payload", "message_count") for each in got] == [("0", 4), ("1", 3), ("2", 2)]
    site.until(lambda: (site.ready("q"), site.ready("dead")) == (5 - left, dead))
    assert site.bodies("q") == numbered(5)[left:]
    assert [deaths(properties) for _, properties, _ in site.messages("dead")] == [[("q", "rejected", 1)]] * dead


def test_get_gives_no_more_than_there_is(site, api):
    site.fill(["q"], 2)
    assert [len(api.post(GET, {**TAKE, "count": 100})) for _ in range(2)] == [2, 0]


@pytest.mark.shardmq_only("RabbitMQ counts each look as a delivery")
def test_looking_often_at_a_quorum_queue_drops_nothing(site):
    site.fill([site.queue({"x-queue-type": "quorum", "x-delivery-limit": 1}, name="q")], 1)
    for _ in range(4):
        assert len(site.api.post(GET, {**TAKE, "ackmode": "reject_requeue_true"})) == 1
    assert site.marked("q") == [(b"0", False)]


def test_unroutable_message_is_reported(api):
    assert api.post(PUBLISH, message("nowhere")) == {"routed": False}


def test_publish_that_a_full_queue_refuses_is_no_success(site):
    site.fill([site.queue({"x-max-length": 1, "x-overflow": "reject-publish"}, name="q")], 1)
    site.api.refused(400, "POST", PUBLISH, message("q"))
    assert site.bodies("q") == [b"0"]


def test_publish_obeys_the_rules_of_amqp(site, api):
    site.ch.queue_bind("q", site.exchange("fanout", name="inner", internal=True))
    api.refused(400, "POST", PUBLISH, message("q", user_id="someone-else"), "user_id")
    api.refused(400, "POST", PUBLISH, message("q", expiration="soon"), "expiration")
    api.refused(400, "POST", "exchanges/{v}/inner/publish", message("q"), "internal")
    assert site.ready("q") == 0


def test_purge_leaves_unacknowledged_messages(site, api):
    site.fill(["q"], 3)
    wire, _ = site.hold("q", 1)
    assert api.status("DELETE", "queues/{v}/q/contents") == 204
    wire.close()
    assert (site.get("q")[2], site.ready("q")) == (b"0", 0)
