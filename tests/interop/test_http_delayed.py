"""What the HTTP API shows of due times, retries, ordered groups and de-duplication, and does to a delayed message."""

import random
import time

import pytest
from pika import spec

from features import QUORUM, confirming, dead_letter_to, reject
from manage import Commands
from management import names, pick
from operating import Operator
from storage import LITTLE_MEMORY, PERSISTENT

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no delayed messages to manage")
both_types = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
HOUR_MS = 3_600_000
QUEUE, DELAYED = "queues/{v}/q", "queues/{v}/q/delayed"
RETRY = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 2 * HOUR_MS}


def now():
    return int(time.time() * 1000)


def hold(broker, body, due, queue="q", delivery_mode=PERSISTENT):
    broker.publish("", queue, body, headers={"x-deliver-at": due}, delivery_mode=delivery_mode)


def payloads(api, path=DELAYED, **query):
    return [row["payload"] for row in api.get(path, **query)]


def handles(api, path=DELAYED):
    """Gives the path of each delayed message, by its body."""
    return {row["payload"]: f"{path}/{row['handle']}" for row in api.get(path)}


@both_types
def test_delayed_messages_are_counted_and_browsed_in_due_order(site, kind):
    site.queue({**kind, **RETRY}, name="q")
    site.queue(name="idle")
    site.expect(QUEUE, messages_delayed=0, next_due=None)
    start, hours = now(), [9, 7, 5, 4, 3, 1, 8]
    for hour in hours:
        hold(site, b"%d" % hour, start + hour * HOUR_MS)
    site.publish("", "q", b"retry")
    reject(site, "q", requeue=True)
    site.publish("", "q", b"ready")

    depths = {"messages": 9, "messages_delayed": 8, "messages_ready": 1, "messages_unacknowledged": 0}
    site.expect(QUEUE, **depths, next_due=start + HOUR_MS, message_bytes=17, message_bytes_ready=5, warnings=[])
    site.expect("vhosts/{v}", **depths)
    assert depths.items() <= site.api_for(site.user("management")).get("overview")["queue_totals"].items()
    assert names(site.api.get("queues/{v}", sort="messages_delayed")) == ["idle", "q"]

    first, retry, *rest = site.api.get(DELAYED)
    assert pick(first, "payload", "due", "redelivered", "message_count") == ("1", start + HOUR_MS, False, 7)
    assert first["properties"]["headers"] == {"x-deliver-at": start + HOUR_MS}
    assert pick(retry, "payload", "redelivered") == ("retry", True) and retry["due"] >= start + 2 * HOUR_MS
    assert [row["payload"] for row in rest] == list("345789")
    assert payloads(site.api, offset=1, count=2, truncate=3) == ["ret", "3"]
    assert payloads(site.api, offset=2**64 - 1) == []
    site.api.refused(400, "GET", DELAYED, None, "1000", count=1001)
    assert payloads(site.api, f"{QUEUE}/messages") == ["ready"]
    site.api.refused(400, "DELETE", QUEUE, **{"if-empty": "true"})
    site.api.delete(f"{QUEUE}/contents")
    site.expect(QUEUE, messages=0, messages_delayed=0, next_due=None)
    assert payloads(site.api) == []


@both_types
def test_a_retry_is_delivered_now_or_cancelled(site, kind):
    site.queue({**kind, **RETRY}, name="q")
    for body in b"a", b"b":
        site.publish("", "q", body)
        reject(site, "q", requeue=True)
    site.expect(QUEUE, messages_delayed=2)
    paths = handles(site.api)
    site.api.delete(paths["a"])
    site.api.post(f"{paths['b']}/deliver", None)
    assert [(method.redelivered, body) for method, _, body in site.messages("q")] == [(True, b"b")]
    site.expect(QUEUE, messages=0, messages_dropped_by_reason={"purged": 1})
    for path in paths.values():
        site.api.refused(404, "DELETE", path)


def test_delivering_and_cancelling_outlast_a_crash_and_an_old_handle_names_no_other_message(new_site):
    site, due = new_site(), now() + HOUR_MS
    routes = {site.queue(kind, name=name): f"queues/{{v}}/{name}/delayed" for name, kind in [("q", {}), ("r", QUORUM)]}
    for queue, route in routes.items():
        for body in b"first", b"early", b"cancelled", b"last":
            hold(site, body, due, queue)
        paths = handles(site.api, route)
        site.api.post(f"{paths['early']}/deliver", None)
        site.api.delete(paths["cancelled"])
        for path in paths["early"], paths["cancelled"]:
            site.api.refused(404, "POST", f"{path}/deliver", None, "no delayed message", "browse them again")
            site.api.refused(404, "DELETE", path, None, "no delayed message")
    site.queue(name="t")
    hold(site, b"transient", due, "t", delivery_mode=1)
    old = handles(site.api, "queues/{v}/t/delayed")["transient"]

    site.restart("kill")
    for queue, route in routes.items():
        assert payloads(site.api, route) == ["first", "last"]
        site.expect(f"queues/{{v}}/{queue}", messages=3, messages_ready=1, next_due=due)
        assert site.bodies(queue) == [b"early"]
    hold(site, b"new", due + 1, "t")
    site.api.refused(404, "DELETE", old)
    assert payloads(site.api, "queues/{v}/t/delayed") == ["new"]


def test_messages_that_are_sorted_and_on_disk_are_browsed_and_cancelled(new_site):
    site, start, count = new_site(*LITTLE_MEMORY), now() + HOUR_MS, 2000
    site.queue(name="q")
    wire, order = confirming(site), random.Random(1).sample(range(count), count)
    for n in order:
        wire.publish("", "q", b"%04d" % n + b"." * 1000, headers={"x-deliver-at": start + n}, delivery_mode=PERSISTENT)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in wire.confirms(count))
    site.restart()
    assert site.expect(QUEUE, messages_delayed=count, next_due=start)["messages_paged_out"] > 0

    def cancel(n):
        """Sorting may still change the handle."""
        (row,) = site.api.get(DELAYED, offset=n, count=1)
        return site.api.status("DELETE", f"{DELAYED}/{row['handle']}") == 204

    cancelled = 1999, 1234, 1, 0
    for n in cancelled:
        site.settled(lambda n=n: cancel(n))
    site.expect(QUEUE, messages_delayed=count - len(cancelled), next_due=start + 2)
    shown = [body for offset in (0, 1000) for body in payloads(site.api, offset=offset, count=1000, truncate=4)]
    assert shown == [f"{n:04}" for n in range(count) if n not in cancelled]


def test_a_made_up_handle_changes_nothing(site):
    site.queue({"x-dedup-window": HOUR_MS}, name="q")
    site.publish("", "q", b"ready", message_id="1")
    hold(site, b"held", now() + HOUR_MS)
    for handle in "7", "x-y", "-", "1-2-3", "1" * 17 + "-0":
        site.api.refused(400, "DELETE", f"{DELAYED}/{handle}", None, "is not a handle")
    for log in 0, 1, 255, 256, 257, 258, 259, 511:
        for method, end in ("DELETE", ""), ("POST", "/deliver"):
            site.api.refused(404, method, f"{DELAYED}/{log << 55:x}-0{end}")
    site.api.refused(404, "DELETE", f"{DELAYED}/{2**64 - 1:x}-{2**64 - 1:x}")
    site.api.refused(404, "GET", "queues/{v}/absent/delayed")
    site.expect(QUEUE, messages_ready=1, messages_delayed=1, dedup_keys=1)


def check_permissions(site, method, path, **needed):
    for lacking in needed:
        site.api_for(site.user("administrator", permissions={lacking: "^none$"})).refused(401, method, path)
    only = dict.fromkeys(["configure", "write", "read"], "^none$") | needed
    site.api_for(site.user("management", permissions=only)).call(method, path)


def test_a_queue_needs_the_permissions_of_browsing_redriving_and_purging(site):
    site.queue(name="q")
    for body in b"a", b"b":
        hold(site, body, now() + HOUR_MS)
    paths = handles(site.api)
    check_permissions(site, "GET", DELAYED, read="^q$")
    check_permissions(site, "POST", f"{paths['a']}/deliver", read="^q$", write=r"^amq\.default$")
    check_permissions(site, "DELETE", paths["b"], read="^q$")
    site.expect(QUEUE, messages=1, messages_ready=1)


@both_types
def test_a_move_or_redrive_neither_delays_again_nor_drops_a_duplicate(site, kind):
    dedup = {**kind, "x-dedup-window": HOUR_MS}
    site.queue(dedup, name="dead")
    site.queue({**dedup, **dead_letter_to("dead")}, name="q")
    site.queue(dedup, name="other")
    headers = {"x-deliver-after": HOUR_MS}
    for queue in "q", "other":
        site.publish("", queue, queue.encode(), headers=headers, message_id="1")
    assert site.api.post(f"{QUEUE}/move", {"to": "other"})["moved"] == 0
    site.api.post(f"{handles(site.api)['q']}/deliver", None)
    reject(site, "q")
    site.expect("queues/{v}/dead", messages_ready=1)
    assert site.api.post("queues/{v}/dead/redrive", {})["moved"] == 1
    assert site.api.post(f"{QUEUE}/move", {"to": "other"})["moved"] == 1
    _, properties, body = site.get("other")
    assert body == b"q" and headers.items() <= properties.headers.items()
    assert site.expect("queues/{v}/other", messages=1, messages_delayed=1)["message_stats"]["duplicate"] == 0


@both_types
def test_the_largest_blocked_groups_and_duplicates_are_shown(site, kind):
    site.queue({**kind, "x-group-by": "header:g", "x-dedup-window": HOUR_MS}, name="q")
    sizes = [3, 7, 1, 5, 2, 6, 4]
    for size in sizes:
        for n in range(size):
            site.publish("", "q", b"m", headers={"g": f"of {size}"}, message_id=f"{size}.{n}")
    for _ in range(2):
        site.publish("", "q", b"again", message_id="1.0")
    for _ in sizes:
        site.get("q", auto_ack=False)
    assert site.ch.basic_get("q")[0] is None
    groups = [{"group": f"of {size}", "messages": size - 1} for size in (7, 6, 5, 4, 3)]
    queue = site.expect(QUEUE, messages_ready=21, messages_blocked=21, blocked_groups=groups, dedup_keys=28)
    assert (queue["message_stats"]["duplicate"], queue["messages_dropped"], queue["warnings"]) == (2, 0, [])


def test_ignored_due_times_and_groups_are_warnings(site):
    site.queue({"x-max-priority": 5}, name="q")
    for due in "tomorrow", now() + 11 * 365 * 24 * HOUR_MS:
        hold(site, b"m", due)
    site.policy({"group-by": "routing-key"})
    ignored, grouping = site.expect(QUEUE, messages_ready=2, policy="p")["warnings"]
    assert "x-deliver-at or x-deliver-after was ignored in 2 of its messages" in ignored
    assert "'group-by' has no effect" in grouping and "x-max-priority" in grouping


def test_keys_that_fill_their_memory_are_a_warning_until_they_are_forgotten(new_site):
    site = new_site(*LITTLE_MEMORY)
    site.queue({"x-max-length": 1}, name="q")
    site.policy({"dedup-window": HOUR_MS})
    wire, count = confirming(site), 22_000
    for n in range(count):
        wire.publish("", "q", b"", message_id=str(n))
    refused = sum(len(settled) for event, settled in wire.confirms(count) if event.is_a(spec.Basic.Nack))
    queue = site.expect(QUEUE, dedup_keys=count - refused)
    assert queue["messages_dropped_by_reason"]["dedup_keys_full"] == refused > 0
    (warning,) = queue["warnings"]
    assert "keys have used up their share of memory" in warning
    site.policy({"dedup-window": 1})
    site.expect(QUEUE, dedup_keys=0, warnings=[])


def test_a_delayed_exchange_is_browsed_and_delivers_or_cancels_with_its_own_permissions(site):
    site.exchange("x-delayed-message", name="x", durable=True, arguments={"x-delayed-type": "topic"})
    site.queue(name="q", bind="x", key="a.*")
    route, start = "exchanges/{v}/x/delayed", now()
    for hours in 3, 1, 2:
        site.publish("x", "a.b", b"%d" % hours, headers={"x-delay": hours * HOUR_MS})
    rows, paths = site.api.get(route), handles(site.api, route)
    assert [pick(row, "payload", "exchange", "routing_key") for row in rows] == [(n, "x", "a.b") for n in "123"]
    assert site.expect("exchanges/{v}/x", messages_delayed=3)["next_due"] == rows[0]["due"] >= start + HOUR_MS
    site.expect("vhosts/{v}", messages=0, exchange_messages_delayed=3)

    check_permissions(site, "GET", route, read="^x$")
    check_permissions(site, "POST", f"{paths['2']}/deliver", read="^x$", write="^x$")
    check_permissions(site, "DELETE", paths["1"], read="^x$", configure="^x$")
    limited = site.user("management")
    site.api.put(f"topic-permissions/{{v}}/{limited}", {"exchange": "x", "write": ".*", "read": r"^b\."})
    site.api_for(limited).refused(401, "GET", route, None, "topic")

    _, properties, body = site.get("q")
    assert (body, properties.headers) == (b"2", {"x-delay": -2 * HOUR_MS})
    site.expect("exchanges/{v}/x", messages_delayed=1, next_due=rows[2]["due"])
    assert payloads(site.api, route) == ["3"] and site.bodies("q") == []
    site.api.refused(404, "POST", f"{paths['2']}/deliver")
    site.api.refused(404, "GET", "queues/{v}/amq.delayed.x/delayed")
    for other in "amq.topic", "amq.default":
        site.api.refused(400, "GET", f"exchanges/{{v}}/{other}/delayed", None, "x-delayed-message")


def test_a_backup_counts_delayed_messages_but_no_keys(new_broker, tmp_path):
    broker = new_broker()
    broker.queue({"x-dedup-window": HOUR_MS}, name="q")
    broker.publish("", "q", b"ready", message_id="1", delivery_mode=PERSISTENT)
    hold(broker, b"held", now() + HOUR_MS)
    assert Commands(broker.server.http_url).json("backup", str(tmp_path / "backup"))["messages"] == 2


def test_another_node_shows_delivers_and_cancels(cluster):
    operator, due = Operator(cluster), now() + HOUR_MS
    operator.wait_until_whole()
    api, broker = operator.api(1), cluster.broker(3)
    for name, kind in ("classic", {}), ("quorum", QUORUM):
        queue = operator.declare(2, name, {**kind, "x-group-by": "routing-key", "x-dedup-window": HOUR_MS})
        path = f"queues/{{v}}/{queue}"
        for n, body in enumerate([b"kept", b"early", b"cancelled"]):
            hold(broker, body, due + n, queue)
        for key in "1", "2", "2":
            broker.publish("", queue, key.encode(), message_id=key)
        broker.get(queue, auto_ack=False)
        assert broker.ch.basic_get(queue)[0] is None
        groups = [{"group": queue, "messages": 1}]
        shown = operator.expect(1, path, messages=5, messages_delayed=3, next_due=due, blocked_groups=groups)
        assert (shown["dedup_keys"], shown["message_stats"]["duplicate"]) == (2, 1)

        paths = handles(api, f"{path}/delayed")
        api.post(f"{paths['early']}/deliver", None)
        api.delete(paths["cancelled"])
        api.refused(404, "DELETE", paths["cancelled"])
        assert [pick(row, "payload", "due") for row in api.get(f"{path}/delayed")] == [("kept", due)]
        assert payloads(api, f"{path}/messages") == ["2", "early"]
    assert operator.api(3).get("overview")["queue_totals"]["messages_delayed"] == 2

    broker.exchange("x-delayed-message", name="x", durable=True, arguments={"x-delayed-type": "fanout"})
    queue, route = broker.queue(bind="x"), "exchanges/{v}/x/delayed"
    for body in b"early", b"cancelled":
        broker.publish("x", "", body, headers={"x-delay": HOUR_MS})
    paths = handles(api, route)
    operator.api(2).post(f"{paths['early']}/deliver", None)
    operator.api(3).delete(paths["cancelled"])
    assert broker.get(queue)[2] == b"early"
    assert payloads(api, route) == []
