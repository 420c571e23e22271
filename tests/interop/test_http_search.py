"""Searching a queue, summing up its dead letters, and pages of large messages."""

import pytest

from features import QUORUM, dead_letter_to, each_queue_type, publish_all, reject
from management import pick
from storage import LITTLE_MEMORY, bulky

pytestmark = pytest.mark.shardmq_only("RabbitMQ cannot browse")

MESSAGES = "queues/{v}/q/messages"


def found(site, **query):
    return [row["payload"] for row in site.api.get(MESSAGES, **query)]


def test_search_covers_body_headers_and_ids_and_nothing_else(site):
    site.queue(name="q")
    places = {
        "message id": {"message_id": "a-Needle-b"},
        "correlation id": {"correlation_id": "needle"},
        "value": {"headers": {"h": "NEEDLE"}},
        "name": {"headers": {"x-needle": None}},
        "nested": {"headers": {"h": [1, {"deep": [b"\xffneedle"]}]}},
        "a needle in the body": {},
    }
    for body, properties in places.items():
        site.publish("", "q", body.encode(), **properties)
    site.publish("", "q", b"other", app_id="needle", headers={"BCC": ["needle"], "n": 4711, "nee": "dle"})
    site.publish("", "q", b"\xff\x00 caf\xc3\xa9 a+b&c.*")
    assert found(site, search="neeDle") == list(places)
    assert found(site, search="471") == ["other"]
    assert [row["payload_encoding"] for row in site.api.get(MESSAGES, search="café a+b&c.*")] == ["base64"]
    assert found(site, search="n.*e") == []
    assert found(site, search=site.api.get(MESSAGES)[2]["id"]) == ["value"]
    assert site.api.get(MESSAGES, search="") == site.api.get(MESSAGES)
    site.api.refused(400, "GET", "queues/{v}/q/delayed", None, "cannot be searched", search="needle")


@pytest.mark.parametrize(
    "arguments",
    [{"x-max-priority": 3}, {"x-group-by": "header:g"}, {**QUORUM, "x-delivery-limit": -1}],
    ids=["priorities", "groups", "requeues at the back"],
)
def test_search_answers_as_browse_does_and_changes_nothing(site, arguments):
    site.queue(arguments, name="q")
    publish_all(site, [("", "q", b"item %d" % n, {"priority": n % 3, "headers": {"g": n % 4}}) for n in range(30)])
    site.hold("q", 2)
    reject(site, "q", requeue=True)
    site.until(lambda: site.ready("q") == 28)
    before = site.api.get(MESSAGES, count=99)
    assert len(before) == 28
    for query in {"count": 99}, {"offset": 25}, {"offset": 3, "count": 4, "truncate": 2, "encoding": "base64"}:
        assert site.api.get(MESSAGES, search="item", **query) == site.api.get(MESSAGES, **query)
    ones = [row["id"] for row in before if "item 1" in row["payload"]]
    page = site.api.get(MESSAGES, search="item 1", offset=2, count=3)
    assert [pick(row, "id", "message_count") for row in page] == [(ones[n], len(ones) - n - 1) for n in (2, 3, 4)]
    assert site.api.get(MESSAGES, count=99) == before


@each_queue_type
def test_search_reads_past_many_steps(site, kind):
    site.fill([site.queue(kind, name="q")], 5000)
    assert found(site, search="999") == ["999", "1999", "2999", "3999", "4999"]
    assert site.api.get(MESSAGES, search="0", count=1)[0]["message_count"] + 1 == sum(
        "0" in str(n) for n in range(5000)
    )


def test_backlog_on_disk_is_searched_whole_and_one_message_is_taken_from_it(new_site):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(400)
    site.store([site.queue(name="q")], bodies)
    site.queue(name="other")
    site.restart()
    rows = site.api.get(MESSAGES, search="99>", truncate=8)
    assert [row["payload"] for row in rows] == [f"<000{n}99>" for n in range(4)]
    site.restart()
    assert site.api.send("GET", f"{MESSAGES}/{rows[0]['id']}/body").content == bodies[99]
    site.api.delete(f"{MESSAGES}/{rows[1]['id']}")
    assert site.api.post(f"{MESSAGES}/move", {"to": "other", "ids": [rows[2]["id"]]})["moved"] == 1
    site.restart("kill")
    site.expect_bodies("q", [body for n, body in enumerate(bodies) if n not in (199, 299)])
    site.expect_bodies("other", [bodies[299]])


def test_every_large_message_is_on_some_page(site):
    site.queue(name="q")
    heads = [f"<{n:06}>" for n in range(10)]
    for head in heads:
        body = head.encode().ljust(4 << 20)
        site.publish("", "q", body)
        site.publish("", "q", body, headers={"x-deliver-after": 3_600_000})
    for path, query in (MESSAGES, {}), (MESSAGES, {"search": "<0"}), ("queues/{v}/q/delayed", {}):
        rows = site.api.get(path, count=10, truncate=8, **query)
        assert [pick(row, "payload", "message_count") for row in rows] == list(zip(heads, range(9, -1, -1)))
    peek = {"count": 10, "ackmode": "ack_requeue_true", "encoding": "auto", "truncate": 8}
    assert [row["payload"] for row in site.api.post("queues/{v}/q/get", peek)] == heads

    # Whole bodies end a page early, and its last row says how many are still to come.
    first = site.api.get(MESSAGES, count=10)
    assert (len(first), first[-1]["message_count"]) == (8, 2)
    assert found(site, offset=8, truncate=8) == heads[8:]


def test_dead_letters_are_summed_up_and_listed_by_their_last_death(site):
    site.queue(name="q")
    for name in "a", "b":
        site.queue(dead_letter_to("q"), name=name)
    site.publish("", "q", b"alive", headers={"x-death": "no history"})
    for name, body in ("a", b"a1"), ("b", b"b1"), ("b", b"b2"), ("b", b"b3"):
        site.publish("", name, body)
        reject(site, name)
    for body in b"e1", b"e2":
        site.publish("", "a", body, expiration="0")
    site.until(lambda: site.ready("q") == 7)
    assert site.api.get("queues/{v}/q/dead-letters") == {
        "messages": 7,
        "dead_letters": 6,
        "groups": [
            {"queue": "b", "reason": "rejected", "messages": 3},
            {"queue": "a", "reason": "expired", "messages": 2},
            {"queue": "a", "reason": "rejected", "messages": 1},
        ],
    }
    assert sorted(found(site, death_queue="a")) == ["a1", "e1", "e2"]
    assert found(site, death_queue="a", death_reason="rejected") == ["a1"]
    assert found(site, death_reason="rejected", search="b2") == ["b2"]
    assert site.api.get("queues/{v}/a/dead-letters") == {"messages": 0, "dead_letters": 0, "groups": []}
