"""Moving messages to another queue, and sending dead letters back."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from client import numbered
from features import dead_letter_to, each_queue_type, publish_all, reject
from management import pick
from storage import LITTLE_MEMORY, bulky

pytestmark = pytest.mark.shardmq_only("RabbitMQ needs a shovel for this")

MOVE, REDRIVE = "queues/{v}/q/move", "queues/{v}/dead/redrive"
MANY = 5000  # more than one batch


def outcome(site, path, **body):
    return pick(site.api.post(path, body), "moved", "left")


def drain(site, queue):
    wire, count = site.wire(), site.ready(queue)
    wire.consume(queue, no_ack=True)
    return [event.body for event in wire.deliveries(count)]


@contextlib.contextmanager
def move_under_way(site):
    """Gives the future response to a move of which the first messages have arrived."""
    site.queue(name="to")
    site.store([site.queue(name="q")], numbered(MANY))
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(site.api_for(site.login).send, "POST", MOVE, {"to": "to"})
        while not site.ready("to"):
            pass
        yield response


@each_queue_type
def test_move_keeps_order_and_properties_on_any_shard(site, kind):
    chain = ["q", *site.queues(arguments=kind)[:6]]
    site.queue(kind, name="q")
    publish_all(site, [("", "q", body, {"headers": {"n": 1}, "message_id": "i"}) for body in numbered(50)])
    for source, target in zip(chain, chain[1:]):
        assert site.api.post(f"queues/{{v}}/{source}/move", {"to": target}) == {"moved": 50, "left": 0, "reasons": []}
        assert site.api.get(f"queues/{{v}}/{source}")["messages"] == 0
    arrived = [(body, properties.headers["n"], properties.message_id) for _, properties, body in site.messages(target)]
    assert arrived == [(body, 1, "i") for body in numbered(50)]


def test_count_takes_from_the_head_and_unacknowledged_messages_stay(site):
    site.fill([site.queue(name="q"), site.queue(name="to")], 5)
    site.hold("q", 1)
    assert outcome(site, MOVE, to="to", count=2) == (2, 0)
    assert (site.bodies("to"), site.marked("q")) == ([*numbered(5), b"1", b"2"], [(b"3", False), (b"4", False)])
    assert outcome(site, MOVE, to="to", count=9) == (0, 0)


def test_copies_named_in_cc_are_not_made_again(site):
    for name in "q", "copy", "to":
        site.queue(name=name)
    site.publish("", "q", b"m", headers={"CC": ["copy"]})
    assert outcome(site, MOVE, to="to") == (1, 0)
    assert [site.ready(name) for name in ("q", "copy", "to")] == [0, 1, 1]


@each_queue_type
@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish", "reject-publish-dlx"])
def test_full_target_drops_nothing(site, kind, overflow):
    site.queue({**dead_letter_to(site.queue(name="dead")), "x-max-length": 3, "x-overflow": overflow}, name="to")
    site.fill([site.queue({**kind, "x-delivery-limit": 0}, name="q")], 8)
    answer = site.api.post(MOVE, {"to": "to"})
    assert pick(answer, "moved", "left") == (3, 5) and "full" in answer["reasons"][0]
    assert (site.bodies("to"), site.ready("dead")) == (numbered(3), 0)
    assert site.marked("q") == [(body, False) for body in numbered(8)[3:]]


@pytest.mark.parametrize(
    "status, body", [(404, {"to": "none"}), (400, {"to": "q"}), (400, {}), (400, {"to": "to", "count": -1})], ids=str
)
def test_bad_move_leaves_the_source(site, status, body):
    site.fill([site.queue(name="q"), site.queue(name="to")], 2)
    site.api.refused(status, "POST", MOVE, body)
    assert site.marked("q") == [(b"0", False), (b"1", False)]


def test_move_ends_though_the_messages_come_back(site):
    site.queue({**dead_letter_to("q"), "x-message-ttl": 0}, name="to")
    site.fill([site.queue(name="q")], 20)
    assert outcome(site, MOVE, to="to") == (20, 0)


def test_target_deleted_midway_leaves_the_rest_in_the_source(site):
    with move_under_way(site) as response:
        taken = site.ch.queue_delete("to").method.message_count
        assert response.result().json()["moved"] <= taken
    assert drain(site, "q")[-(MANY - taken) or MANY :] == numbered(MANY)[taken:]


def test_crash_midway_loses_nothing(new_site):
    site = new_site()
    with move_under_way(site) as response:
        site.end("kill")
        with contextlib.suppress(requests.ConnectionError):
            response.result()
    site.start()
    assert set(drain(site, "to") + drain(site, "q")) == set(numbered(MANY))


def test_source_keeps_what_the_target_cannot_store(new_site):
    site = new_site()
    site.queue(name="to")
    # A journal records each sync a moment later. After a durable source's, that write could raise the alarm first.
    site.ch.queue_declare("q", durable=False)
    site.store(["q"], numbered(10))
    site.server.limit_file_size(0)
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(site.api_for(site.login).send, "POST", MOVE, {"to": "to"})
        site.server.wait_for_log(message="blocking publishers")
        assert site.api.get("queues/{v}/q")["messages"] == 10
        site.server.limit_file_size()
        assert response.result().json()["moved"] == 10
    site.restart("kill")
    assert site.bodies("to") == numbered(10)


def test_backlog_on_disk_moves_whole(new_site):
    site, bodies = new_site(*LITTLE_MEMORY), bulky(600)
    site.queue(name="to")
    site.store([site.queue(name="q")], bodies)
    assert outcome(site, MOVE, to="to") == (600, 0)
    site.restart()
    assert site.ready("q") == 0
    site.expect_bodies("to", bodies)


def kill_letters(site, queue, bodies):
    """Sends the bodies through amq.topic into the queue, and from there to the queue `dead`."""
    expected = site.ready(site.queue(name="dead")) + len(bodies)
    site.queue(dead_letter_to("dead"), name=queue, bind="amq.topic", key=f"key.{queue}")
    for body in bodies:
        site.publish("amq.topic", f"key.{queue}", body)
        reject(site, queue)
    site.until(lambda: site.ready("dead") == expected)


def test_redrive_returns_each_letter_to_its_own_queue_only(site):
    kill_letters(site, "a", [b"a1", b"a2"])
    kill_letters(site, "b", [b"b1", b"b2"])
    site.queue(name="bystander", bind="amq.topic", key="#")
    assert outcome(site, REDRIVE, count=3) == (3, 0)
    back = [(method.exchange, method.routing_key, body) for name in "ab" for method, _, body in site.messages(name)]
    assert back == [("amq.topic", "key.a", b"a1"), ("amq.topic", "key.a", b"a2"), ("amq.topic", "key.b", b"b1")]
    assert (site.bodies("dead"), site.ready("bystander")) == ([b"b2"], 0)


def test_redriven_letter_can_die_and_return_again(site):
    kill_letters(site, "a", [b"m"])
    for _ in range(2):
        assert outcome(site, REDRIVE) == (1, 0)
        assert reject(site, "a")[2] == b"m"
        site.until(lambda: site.ready("dead") == 1)


def test_redriven_letter_that_expires_again_is_not_taken_for_a_cycle(site):
    site.queue({**dead_letter_to(site.queue(name="dead")), "x-message-ttl": 0}, name="a")
    site.publish("", "a", b"m")
    for _ in range(2):
        site.until(lambda: site.ready("dead") == 1)
        assert outcome(site, REDRIVE) == (1, 0)
    assert site.get("dead")[2] == b"m"


def test_redrive_passes_over_what_cannot_go_back(site):
    kill_letters(site, "gone", [b"orphan"])
    site.publish("", "dead", b"alive")
    site.publish("", "dead", b"forged", headers={"x-death": [{"queue": 7}, "text"]})
    kill_letters(site, "a", [b"m"])
    site.ch.queue_delete("gone")
    answer = site.api.post(REDRIVE, {})
    assert pick(answer, "moved", "left") == (1, 3) and "gone" in str(answer["reasons"])
    assert site.bodies("a") == [b"m"]
    assert site.marked("dead") == [(b"orphan", False), (b"alive", False), (b"forged", False)]


def test_redrive_reaches_letters_behind_many_that_stay(site):
    site.fill([site.queue(name="dead")], MANY)
    kill_letters(site, "a", [b"m"])
    assert outcome(site, REDRIVE) == (1, MANY)
    assert drain(site, "dead") == numbered(MANY)
