"""Looking at a queue's messages without changing them."""

import pytest

from client import numbered
from features import each_queue_type, publish_all, reject
from management import TAKE, pick
from storage import LITTLE_MEMORY, bulky

pytestmark = pytest.mark.shardmq_only("RabbitMQ cannot browse")

BROWSE = "queues/{v}/q/messages"


def browse(site, **query):
    return [message["payload"].encode() for message in site.api.get(BROWSE, **query)]


@each_queue_type
def test_browsing_changes_nothing(site, kind):
    site.fill([site.queue({**kind, "x-delivery-limit": 1}, name="q")], 30)
    for _ in range(3):
        assert browse(site) == numbered(20)
    assert not site.api.get("queues/{v}/q")["message_stats"]["deliver_get"]
    assert site.marked("q") == [(body, False) for body in numbered(30)]


@pytest.mark.parametrize("offset, count", [(0, 1), (3, 4), (8, 5), (10, 1), (2**40, 1), (0, 0), (0, 1000)])
def test_offset_and_count_choose_a_slice(site, offset, count):
    site.fill([site.queue(name="q")], 10)
    assert browse(site, offset=offset, count=count) == numbered(10)[offset : offset + count]


def test_message_looks_as_get_gives_it(site):
    site.queue(name="q", bind="amq.topic", key="#")
    site.publish("amq.topic", "a.b", b"<b>text</b>", headers={"n": [1]}, content_type="text/html")
    site.publish("amq.topic", "c", b"\xff\x00", delivery_mode=2)
    browsed = site.api.get(BROWSE)
    assert len({message.pop("id") for message in browsed}) == 2
    assert browsed == site.api.post("queues/{v}/q/get", {**TAKE, "count": 2})


def test_truncation_and_encoding(site):
    site.store([site.queue(name="q")], [b"abcdef"])
    fields = "payload", "payload_encoding", "payload_bytes"
    assert pick(site.api.get(BROWSE, truncate=3)[0], *fields) == ("abc", "string", 6)
    assert pick(site.api.get(BROWSE, truncate=3, encoding="base64")[0], *fields) == ("YWJj", "base64", 6)


def test_order_is_that_of_delivery_with_priorities_and_requeues(site):
    site.queue({"x-max-priority": 5}, name="q")
    publish_all(site, [("", "q", b"%d" % n, {"priority": n % 4}) for n in range(24)])
    site.hold("q", 2)
    reject(site, "q", requeue=True)
    site.until(lambda: site.ready("q") == 22)
    seen = [(message["payload"].encode(), message["redelivered"]) for message in site.api.get(BROWSE, count=99)]
    assert browse(site, offset=3, count=9) == [body for body, _ in seen[3:12]]
    assert seen[0] == (b"11", True)
    assert site.marked("q") == seen


@pytest.mark.parametrize("query", [{"count": 1001}, {"count": -1}, {"offset": "x"}, {"encoding": "rot13"}], ids=str)
def test_bad_query_is_named(site, query):
    site.queue(name="q")
    site.api.refused(400, "GET", BROWSE, None, *query, **query)


def test_queue_must_exist_and_not_be_exclusive(site):
    site.api.refused(404, "GET", BROWSE)
    site.ch.queue_declare("q", exclusive=True)
    site.api.refused(400, "GET", BROWSE, None, "exclusive")


@pytest.mark.parametrize("arguments", [None, {"x-max-priority": 3}], ids=["plain", "priorities"])
def test_backlog_on_disk_is_browsed_at_any_depth(new_site, arguments):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(500)
    site.store([site.queue(arguments, name="q")], bodies)
    for restart in True, False:
        for offset in 0, 130, 270, 495:
            same = browse(site, offset=offset, count=10) == bodies[offset : offset + 10]
            assert same, offset
        assert browse(site, count=1000, truncate=8) == [body[:8] for body in bodies]
        if restart:
            site.restart()
    site.expect_bodies("q", bodies)
