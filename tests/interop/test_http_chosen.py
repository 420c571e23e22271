"""Downloading, deleting, moving and redriving messages by their ids."""

import random

import pytest
from pika import spec

from client import numbered
from cluster import SETTLE_S
from features import LONG_MS, QUORUM, dead_letter_to, each_queue_type, publish_all, reject
from manage import Commands
from management import pick
from operating import Operator
from storage import TRANSIENT
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ's messages have no ids")

MESSAGES = "queues/{v}/q/messages"
FULL = {"x-max-length": 0}


def ids(api, queue="q", **query):
    """By body."""
    return {row["payload"]: row["id"] for row in api.get(f"queues/{{v}}/{queue}/messages", count=1000, **query)}


def causes(answer):
    return [skipped["cause"] for skipped in answer["skipped"]]


def park(broker, queue, body):
    broker.publish("", queue, body)
    for _ in range(21):
        reject(broker, queue, requeue=True)
    assert broker.ready(queue) == 0


@each_queue_type
def test_others_keep_their_order_flags_and_counts(site, kind):
    site.fill([site.queue({**kind, "x-delivery-limit": 5}, name="q")], 8)
    site.queue(name="other")
    wire, _ = site.hold("q", 3)
    wire.close()
    site.until(lambda: site.ready("q") == 8)
    known = ids(site.api)
    answer = site.api.post(f"{MESSAGES}/delete", {"ids": [known["1"], known["5"], known["1"]]})
    assert answer == {"deleted": 2, "skipped": []}
    answer = site.api.post(f"{MESSAGES}/move", {"to": "other", "ids": [known["7"], known["3"]]})
    assert answer == {"moved": 2, "skipped": []}
    site.expect("queues/{v}/q", messages=4, messages_dropped_by_reason={"purged": 2})
    left = [(body, got.redelivered, properties.headers) for got, properties, body in site.messages("q")]
    once = {"x-delivery-count": 1}
    assert left == [(b"0", True, once), (b"2", True, once), (b"4", False, None), (b"6", False, None)]
    assert site.bodies("other") == [b"7", b"3"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-max-length-bytes": 10_000, "x-message-ttl": LONG_MS},
        {"x-max-priority": 2},
        {"x-group-by": "header:g"},
        {**QUORUM, "x-delivery-limit": -1},
    ],
    ids=["limits", "priorities", "groups", "requeues at the back"],
)
def test_deletions_and_refused_moves_among_gets_and_requeues_disturb_nothing(site, arguments):
    site.queue(arguments, name="q")
    site.queue(FULL, name="full")
    dice, held, has_groups = random.Random(1), {}, "x-group-by" in arguments
    properties = [{"priority": n % 3, "headers": {"g": n % 4}} for n in range(60)]
    publish_all(site, [("", "q", b"%d" % n, each) for n, each in enumerate(properties)])

    def listed():
        site.ready("q")  # its answer follows the channel's earlier settlements
        return [pick(row, "payload", "id", "redelivered") for row in site.api.get(MESSAGES, count=99)]

    def get():
        got, _, body = site.ch.basic_get("q")
        if got and has_groups:
            assert int(body) % 4 not in {int(other) % 4 for other in held}
        return got and (body.decode(), got.delivery_tag)

    for _ in range(70):
        before, step = listed(), dice.choice(["delete", "move", "get", "get", "requeue"])
        chosen = dice.choice(before[: dice.choice([3, 99])])
        if step == "delete":
            site.api.delete(f"{MESSAGES}/{chosen[1]}")
            assert listed() == [row for row in before if row != chosen]
        elif step == "move":
            assert causes(site.api.post(f"{MESSAGES}/move", {"to": "full", "ids": [chosen[1]]})) == ["refused"]
            after = listed()
            if "x-delivery-limit" in arguments:
                # One that was requeued at the back returns to the front.
                after.remove(chosen)
                before.remove(chosen)
            assert after == before
        elif step == "get" and (taken := get()):
            free = (row for row in before if not has_groups or int(row[0]) % 4 not in {int(n) % 4 for n in held})
            assert taken[0] == next(free)[0]
            held[taken[0]] = taken[1]
        elif held:
            site.ch.basic_nack(held.pop(dice.choice(list(held))), requeue=True)

    for tag in held.values():
        site.ch.basic_ack(tag)
    expected = [body.encode() for body, _, _ in listed()]
    assert len(expected) > 10
    wire = site.wire()
    wire.consume("q", no_ack=True)
    site.expect("queues/{v}/q", messages=0, message_bytes=0)
    delivered = [wire.expect(spec.Basic.Deliver).body for _ in expected]
    order = (lambda body: int(body) % 4) if has_groups else (lambda body: 0)
    assert sorted(delivered, key=order) == sorted(expected, key=order)


def test_message_that_is_gone_unacked_or_delayed_is_reported(site):
    site.fill([site.queue({"x-delayed-retry-type": "all", "x-delayed-retry-min": LONG_MS}, name="q")], 4)
    site.queue(name="other")
    known = ids(site.api)
    site.get("q")
    site.get("q", auto_ack=False)
    reject(site, "q", requeue=True)
    site.expect("queues/{v}/q", messages_delayed=1, messages=3)
    withheld = [known[n] for n in "012"]
    for verb in "delete", "move", "redrive":
        answer = site.api.post(f"{MESSAGES}/{verb}", {"to": "other", "ids": withheld})
        assert causes(answer) == ["gone", "unacked", "delayed"]
        assert [skipped["id"] for skipped in answer["skipped"]] == withheld
    site.api.refused(404, "DELETE", f"{MESSAGES}/{known['0']}", None, "no longer")
    site.api.refused(404, "GET", f"{MESSAGES}/{known['0']}/body", None, "no longer")
    site.api.refused(409, "DELETE", f"{MESSAGES}/{known['1']}", None, "a consumer has it")
    assert (site.bodies("q"), site.bodies("other")) == ([b"3"], [])


def test_redrive_returns_dead_letters_and_parked_messages_and_leaves_others(site):
    site.queue(QUORUM, name="q")
    site.queue(dead_letter_to("q"), name="work")
    for body in b"parked", b"stays parked", b"deleted":
        park(site, "q", body)
    for body in b"stays dead", b"dead":
        site.publish("", "work", body)
        reject(site, "work")
    site.publish("", "q", b"alive")
    site.until(lambda: site.ready("q") == 3)
    assert [pick(row, "payload", "parked") for row in site.api.get(MESSAGES, search="stays")] == [
        ("stays dead", None),
        ("stays parked", True),
    ]
    known = ids(site.api)
    site.api.delete(f"{MESSAGES}/{known['deleted']}")
    answer = site.api.post(f"{MESSAGES}/redrive", {"ids": [known["alive"], known["dead"], known["parked"]]})
    skipped = {"id": known["alive"], "cause": "refused", "reason": "not a dead letter"}
    assert answer == {"moved": 2, "skipped": [skipped]}
    assert site.bodies("work") == [b"dead"]
    assert site.bodies("q") == [b"stays dead", b"alive", b"parked"]
    assert list(ids(site.api)) == ["stays parked"]


def test_paused_queue_is_searched_and_fixed_under_its_consumer(site):
    site.queue(name="q")
    site.queue(name="other")
    site.api.put("queues/{v}/q/pause")
    wire = site.wire()
    wire.consume("q", no_ack=True)
    site.fill(["q"], 4)
    site.api.delete(f"{MESSAGES}/{ids(site.api, search='0')['0']}")
    assert site.api.post(f"{MESSAGES}/move", {"to": "other", "ids": [ids(site.api)["2"]]})["moved"] == 1
    site.api.put("queues/{v}/q/resume")
    assert [wire.expect(spec.Basic.Deliver).body for _ in range(2)] == [b"1", b"3"]
    assert site.bodies("other") == [b"2"]


def test_full_target_drops_nothing_and_the_rest_stay_in_place(site):
    site.fill([site.queue(name="q")], 5)
    site.queue({"x-max-length": 1}, name="other")
    known = ids(site.api)
    answer = site.api.post(f"{MESSAGES}/move", {"to": "other", "ids": [known[n] for n in "132"]})
    assert (answer["moved"], causes(answer)) == (1, ["refused"] * 2)
    assert "is full" in answer["skipped"][1]["reason"]
    assert site.marked("q") == [(body, False) for body in (b"0", b"2", b"3", b"4")]
    assert site.bodies("other") == [b"1"]


def test_id_never_names_a_later_message_with_the_same_content(new_site):
    site, stale = new_site(), []

    def publish_again():
        site.store([site.queue(name="q")], [b"same"], TRANSIENT)
        assert causes(site.api.post(f"{MESSAGES}/delete", {"ids": stale})) == ["gone"] * len(stale)
        stale.append(ids(site.api)["same"])

    publish_again()
    site.restart("kill")
    publish_again()
    site.api.delete("queues/{v}/q")
    publish_again()
    assert len({id.partition("-")[0] for id in stale}) == 1, "the messages had the same position"
    site.api.delete("queues/{v}/q/contents")
    publish_again()
    site.store([site.queue(name="twin")], [b"same"], TRANSIENT)
    site.api.refused(404, "DELETE", f"queues/{{v}}/twin/messages/{stale[2]}")

    until(lambda: site.api.post("queues/{v}/q/convert", {"to": "quorum"})["done"])
    site.restart("kill")
    answer = site.api.post(f"{MESSAGES}/delete", {"ids": stale})
    assert (answer["deleted"], causes(answer)) == (1, ["gone"] * 3)


def test_download_is_exact_and_never_rendered(site):
    site.queue(name="q")
    bodies = [b"", b"<script>alert(1)</script>", bytes(range(256)) * 4096]
    for body in bodies:
        site.publish("", "q", body, content_type="text/html", content_encoding="gzip")
    for row, body in zip(site.api.get(MESSAGES, truncate=1), bodies, strict=True):
        response = site.api.send("GET", f"{MESSAGES}/{row['id']}/body")
        assert response.content == body
        assert pick(response.headers, "Content-Type", "Content-Disposition", "X-Content-Type-Options") == (
            "application/octet-stream",
            f'attachment; filename="message-{row["id"]}.bin"',
            "nosniff",
        )
    assert site.marked("q") == [(body, False) for body in bodies]


def test_bad_request_changes_nothing(site):
    site.fill([site.queue(name="q")], 2)
    site.queue(name="other")
    good = ids(site.api)["0"]
    for bad in "order-17", good[:-1], "":
        site.api.refused(400, "POST", f"{MESSAGES}/delete", {"ids": [good, bad]}, "not the id of a message")
    site.api.refused(400, "POST", f"{MESSAGES}/delete", {}, "ids")
    site.api.refused(400, "POST", f"{MESSAGES}/delete", {"ids": [good] * 1001}, "the most is 1000")
    site.api.refused(400, "POST", f"{MESSAGES}/move", {"to": "q", "ids": [good]}, "itself")
    site.api.refused(404, "POST", f"{MESSAGES}/move", {"to": "absent", "ids": [good]})
    site.api.refused(400, "POST", "queues/{v}/q/move", {"to": "other", "ids": [good]}, "messages/move")
    for position in "f" * 16, "180000000000000", "100000000000000", "2":
        site.api.refused(404, "DELETE", f"{MESSAGES}/{position}-{'0' * 16}")
    assert site.marked("q") == [(body, False) for body in numbered(2)]


def test_each_request_needs_its_permissions_and_no_other(site):
    site.fill([site.queue(name="q")], 3)
    site.queue(name="other")
    known = ids(site.api)
    reading = [
        ("GET", f"{MESSAGES}?search=0", None),
        ("GET", "queues/{v}/q/dead-letters", None),
        ("GET", f"{MESSAGES}/{known['0']}/body", None),
        ("DELETE", f"{MESSAGES}/{known['0']}", None),
        ("POST", f"{MESSAGES}/delete", {"ids": [known["1"]]}),
    ]
    moving = [("POST", f"{MESSAGES}/{verb}", {"to": "other", "ids": [known["2"]]}) for verb in ("redrive", "move")]
    stranger, reader, mover = (
        site.api_for(site.user("management", permissions={"configure": "", "read": read, "write": write}))
        for read, write in [("^other$", ".*"), ("^q$", ""), ("^q$", r"^amq\.default$")]
    )
    for api, requests in (stranger, reading + moving), (reader, moving):
        for request in requests:
            api.refused(401, *request)
    assert site.ready("q") == 3
    for api, requests in (reader, reading), (mover, moving):
        for request in requests:
            assert api.send(*request).ok
    assert (site.bodies("q"), site.bodies("other")) == ([], [b"2"])


def test_commands_search_sum_up_download_delete_move_and_redrive(site, tmp_path):
    commands = Commands(site.http_url)

    def queues(*arguments):
        return "queues", *arguments, "--vhost", site.vhost

    site.queue(name="q")
    site.queue(name="other")
    site.queue(dead_letter_to("q"), name="work")
    for body in b"order 1", b"order 2", b"\xffpoison", b"order 3":
        site.publish("", "work", body)
        reject(site, "work")
    site.until(lambda: site.ready("q") == 4)
    assert commands.table(*queues("dead-letters", "q")) == [{"REASON": "rejected", "DIED-IN": "work", "MESSAGES": "4"}]
    assert commands(*queues("browse", "q", "--reason", "expired")) == "no matching messages\n"
    [poison] = (row["ID"] for row in commands.table(*queues("browse", "q", "--search", "poison", "--died-in", "work")))

    file = tmp_path / "body"
    assert "wrote 7 bytes" in commands(*queues("download", "q", poison, "--output", str(file)))
    with open(tmp_path / "piped", "wb") as piped:
        commands.run(*queues("download", "q", poison), stdout=piped)
    assert file.read_bytes() == (tmp_path / "piped").read_bytes() == b"\xffpoison"
    with commands.at_terminal(*queues("download", "q", poison)) as terminal:
        terminal.expect("add --output FILE")

    known = ids(site.api)
    commands.fails(*queues("delete-messages", "q", poison), saying=["delete 1 message", "--yes"])
    assert commands(*queues("delete-messages", "q", poison, "--yes")).startswith("deleted 1 message")
    assert commands(*queues("redrive", "q", "--id", known["order 3"])) == "moved 1 message back\n"
    move = queues("move", "q", "other", "--id", poison, "--id", known["order 2"])
    commands.fails(*move, status=3, saying=[f"{poison}: it is no longer in the queue"])
    assert [site.bodies(name) for name in ("q", "other", "work")] == [[b"order 1"], [b"order 2"], [b"order 3"]]


def test_ids_work_through_any_node_and_outlast_a_conversion_and_a_leader(cluster):
    operator = Operator(cluster)
    operator.wait_until_whole()
    api, broker = operator.api(1), cluster.broker(3)
    operator.declare(3, "other")
    operator.declare(1, "full", FULL)
    known = {}
    for name, kind in ("classic", {}), ("quorum", QUORUM):
        broker.fill([operator.declare(2, name, kind)], 8)
        path, known[name] = f"queues/{{v}}/{name}/messages", ids(api, name)
        assert ids(operator.api(3), name, search="5") == {"5": known[name]["5"]}
        assert api.send("GET", f"{path}/{known[name]['5']}/body").content == b"5"
        api.delete(f"{path}/{known[name]['5']}")
        assert api.post(f"{path}/move", {"to": "other", "ids": [known[name]["3"]]})["moved"] == 1
        assert causes(api.post(f"{path}/move", {"to": "full", "ids": [known[name]["4"]]})) == ["refused"]
        assert api.get(f"queues/{{v}}/{name}/dead-letters")["messages"] == 6

    until(lambda: api.post("queues/{v}/classic/convert", {"to": "quorum"})["done"], SETTLE_S)
    for name in known:
        cluster.wait_until_replicated(name)
    cluster.kill(2)
    for name, by_body in known.items():
        answer = api.post(f"queues/{{v}}/{name}/messages/delete", {"ids": [by_body[n] for n in "536"]})
        assert (answer["deleted"], causes(answer)) == (1, ["gone"] * 2)
        assert broker.marked(name) == [(b"%d" % n, False) for n in (0, 1, 2, 4, 7)]
    assert broker.bodies("other") == [b"3"] * 2
