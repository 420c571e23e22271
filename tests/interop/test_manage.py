"""What each management command does to a broker, as an AMQP client sees it."""

import base64
import time

import pika
import pytest

from accounts import Logins, refused
from client import numbered

pytestmark = pytest.mark.time_limit(30)


def test_status_has_totals_and_a_row_for_each_shard(managed, shardmq):
    managed.fill([managed.queue(), managed.queue()], 3)
    managed.get(managed.names["queue"][0], auto_ack=False)

    summary, shards = shardmq("status").split("\n\n")
    assert shardmq("--version").strip() in summary
    assert "2 queues" in summary and "5 ready, 1 unacked" in summary
    assert ["Alarms", "none"] in [line.split() for line in summary.splitlines()]
    assert [line.split()[0] for line in shards.splitlines()] == ["SHARD", "0", "1", "2", "3"]
    assert sum(shard["messages"] for shard in shardmq.json("status")["shards"]) == 6


def test_queues_are_listed_filtered_sorted_and_shown(managed, shardmq):
    for name, count in {"jobs.a": 9, "jobs.b": 10, "other": 11}.items():
        managed.fill([managed.queue(name=name)], count)
    managed.get("jobs.a", auto_ack=False)
    managed.ch.basic_consume(managed.queue(name="idle"), print, consumer_tag="the-worker")

    rows = shardmq.table("queues", "--filter", "jobs", "--sort", "ready")
    assert [[row[column] for column in ("NAME", "READY", "UNACKED", "TOTAL")] for row in rows] == [
        ["jobs.b", "10", "0", "10"],
        ["jobs.a", "8", "1", "9"],
    ]
    assert [queue["messages"] for queue in shardmq.json("queues", "list", "--sort", "name")] == [0, 9, 10, 11]
    assert "the-worker" in shardmq("queues", "show", "idle")
    assert shardmq("queues", "--filter", "absent") == "no queues\n"
    shardmq.fails("queues", "--sort", "size", saying=["no column", "ready"])
    shardmq.fails("queues", "--filter", "x", "purge", "other", "--yes", saying=["--filter"])
    shardmq.fails("queues", "--vhost", "absent", saying=['no vhost "absent"'])
    shardmq.fails("queues", "show", "absent", saying=['no queue "absent" in vhost "/"', "`shardmq queues`"])


def test_queue_is_declared_purged_and_deleted(managed, shardmq):
    name = managed.name()
    declare = "queues", "declare", name, "--arg", "x-max-length=2"
    assert "declared" in shardmq(*declare)
    assert "already exists" in shardmq(*declare)
    shardmq.fails("queues", "declare", name, saying=["x-max-length"])
    managed.queue({"x-max-length": 2}, name=name)
    managed.fill([name], 3)

    shardmq.fails("queues", "delete", name, "--if-empty", "--yes", saying=["cannot delete", "empty"])
    assert managed.ready(name) == 2
    shardmq("queues", "purge", name, "--yes")
    assert managed.ready(name) == 0
    shardmq("queues", "delete", name, "--yes")
    assert not managed.exists(name)
    assert "x-message-ttl" in shardmq.run("queues", "declare", "typo", "--arg", "x-mesage-ttl=1").stderr


@pytest.mark.parametrize("name", ["a/b", "..", ".", "100%", "%2F", "a b+c?d#e", "täglich"])
def test_odd_names_reach_their_own_queue(managed, shardmq, name):
    managed.names["queue"].append(name)
    shardmq("queues", "declare", name)
    shardmq("bindings", "add", "amq.direct", name, name)
    managed.publish("amq.direct", name, b"kept", mandatory=True)
    assert shardmq.table("queues", "browse", name)[0]["BODY"] == "kept"
    shardmq("bindings", "remove", "amq.direct", name, name, "--yes")
    assert shardmq("bindings") == "no bindings\n"
    shardmq("queues", "delete", name, "--yes")
    assert not managed.exists(name)


def test_browse_shows_messages_and_changes_nothing(managed, shardmq):
    queue, bodies = managed.queue(), [b"first", b"\xff\x00", ("x" + "é" * 100).encode()]
    for body in bodies:
        managed.publish("", queue, body, headers={"tenant": "acme"})

    rows = shardmq.table("queues", "browse", queue, "--offset", "1")
    assert [(row["OFFSET"], row["BODY"]) for row in rows] == [("1", "base64:/wA="), ("2", "x" + "é" * 29 + "…")]
    full = shardmq("queues", "browse", queue, "--full")
    assert "acme" in full and "é" * 100 in full
    first, second = shardmq.json("queues", "browse", queue, "--count", "2")
    assert [first["payload"].encode(), base64.b64decode(second["payload"])] == bodies[:2]
    assert [(body, got.redelivered) for got, _, body in managed.messages(queue)] == [(body, False) for body in bodies]


def test_delayed_messages_are_shown_named_before_a_deletion_delivered_and_cancelled(managed, shardmq):
    managed.queue(name="q")
    second = int(time.time()) + 3600
    due = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(second))
    for body in b"a", b"b", b"c":
        managed.publish("", "q", body, headers={"x-deliver-at": second * 1000})
    managed.publish("", "q", b"ready")
    shown = [line.split() for line in shardmq("queues", "show", "q").splitlines()]
    assert ["Delayed", "3"] in shown and ["Next", "due", due] in shown
    assert "1 ready, 0 unacked, 3 delayed" in shardmq("status")
    assert [(row["DELAYED"], row["TOTAL"]) for row in shardmq.table("queues")] == [("3", "4")]
    for command in ("queues", "purge", "q"), ("queues", "delete", "q"), ("vhosts", "delete", "/"):
        with shardmq.at_terminal(*command) as terminal:
            terminal.answer("1 message and 3 delayed messages", "n")
            assert terminal.status() == 1

    rows = shardmq.table("queues", "browse", "q", "--delayed")
    assert [(row["BODY"], row["DUE"]) for row in rows] == [("a", due), ("b", due), ("c", due)]
    shardmq("queues", "deliver", "q", rows[2]["HANDLE"])
    shardmq.fails("queues", "cancel", "q", rows[0]["HANDLE"], saying=["--yes"])
    shardmq("queues", "cancel", "q", rows[0]["HANDLE"], "--yes")
    shardmq.fails("queues", "deliver", "q", rows[0]["HANDLE"], saying=["no delayed message has the handle"])
    assert [message["payload"] for message in shardmq.json("queues", "browse", "q", "--delayed")] == ["b"]
    assert managed.bodies("q") == [b"ready", b"c"]


def test_a_delayed_exchange_is_browsed_and_delivers_or_cancels(managed, shardmq):
    managed.exchange("x-delayed-message", name="x", durable=True, arguments={"x-delayed-type": "fanout"})
    managed.queue(name="q", bind="x")
    for body in b"a", b"b":
        managed.publish("x", "k", body, headers={"x-delay": 3_600_000})
    with shardmq.at_terminal("vhosts", "delete", "/") as terminal:
        terminal.answer("0 messages and 2 delayed messages", "n")
        assert terminal.status() == 1
    first, second = shardmq.table("exchanges", "browse", "x")
    assert shardmq("exchanges", "browse", "x", "--offset", "2") == "no delayed messages from offset 2 on\n"
    shardmq("exchanges", "cancel", "x", first["HANDLE"], "--yes")
    shardmq("exchanges", "deliver", "x", second["HANDLE"])
    assert managed.get("q")[2] == b"b"
    assert shardmq("exchanges", "browse", "x") == "no delayed messages\n"
    shardmq.fails("exchanges", "browse", "amq.topic", saying=["cannot hold any"])


def test_blocked_groups_are_shown_as_text_with_the_duplicates(managed, shardmq):
    managed.queue({"x-group-by": "header:g", "x-dedup-window": 3_600_000}, name="q")
    for key in "1233":
        managed.publish("", "q", b"m", headers={"g": "red\x1b[31m\n"}, message_id=key)
    assert [bool(managed.ch.basic_get("q")[0]) for _ in range(2)] == [True, False]
    shown = [line.split() for line in shardmq("queues", "show", "q").splitlines()]
    for line in ["Blocked", "2"], ["Duplicates", "1"], ["Dedup", "keys", "3"], [r"red\u{1b}[31m\n", "2"]:
        assert line in shown


def test_move_reports_what_a_full_target_left(managed, shardmq):
    source, roomy, small = managed.queue(), managed.queue(), managed.queue({"x-max-length": 3})
    managed.fill([source], 10)

    assert "moved 2 messages" in shardmq("queues", "move", source, roomy, "--count", "2")
    partial = shardmq.fails("queues", "move", source, small, status=3, saying=["5 messages stayed", "full"])
    assert "moved 3 messages" in partial.stdout
    assert shardmq.json("queues", "move", source, small, status=3)["left"] == 5
    shardmq.fails("queues", "move", source, "absent", saying=['no queue "absent"'])
    assert [managed.bodies(queue) for queue in (roomy, small, source)] == [
        numbered(10)[part] for part in (slice(2), slice(2, 5), slice(5, None))
    ]


def test_redrive_returns_dead_letters_and_leaves_the_rest(managed, shardmq):
    dead = managed.queue()
    work = managed.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    managed.publish("", dead, b"never died")
    managed.publish("", work, b"failed")
    managed.ch.basic_reject(managed.get(work, auto_ack=False)[0].delivery_tag, requeue=False)
    managed.until(lambda: managed.ready(dead) == 2)

    assert [(row["DIED-IN"], row["REASON"]) for row in shardmq.table("queues", "browse", dead)] == [
        ("-", "-"),
        (work, "rejected"),
    ]
    partial = shardmq.fails("queues", "redrive", dead, status=3, saying=["1 message stayed"])
    assert partial.stdout == "moved 1 message back\n"
    assert (managed.bodies(work), managed.bodies(dead)) == ([b"failed"], [b"never died"])


def test_exchanges_and_bindings_route_as_explained(managed, shardmq):
    pdfs, rest = managed.queue(name="pdfs"), managed.queue(name="rest", bind="amq.fanout")
    shardmq("exchanges", "declare", "events", "--type", "topic", "--arg", "alternate-exchange=amq.fanout")
    shardmq("exchanges", "declare", "files", "--type", "headers", "--internal")
    shardmq("bindings", "add", "events", "files", "file.#", "--to-exchange")
    for version in "version=2", "version=3":
        shardmq("bindings", "add", "files", pdfs, "--arg", version)

    assert shardmq("exchanges", "explain", "events", "file.new", "-H", "version=2").splitlines() == [
        "exchange events (topic): 1 of 1 binding matched",
        "  file.# -> exchange files",
        "exchange files (headers): 1 of 2 bindings matched",
        "  version=2 -> queue pdfs",
        '  missed version=3 -> queue pdfs: The header "version" is the number 2, not the number 3.',
        "reaches 1 queue: pdfs",
    ]
    assert "alternate exchange amq.fanout takes over" in shardmq("exchanges", "explain", "events", "other")
    assert shardmq.json("exchanges", "explain", "", rest)["queues"] == [rest]
    assert shardmq.table("exchanges", "--filter", "files")[0]["INTERNAL"] == "true"

    shardmq.fails("bindings", "remove", "files", pdfs, "--yes", saying=["there is no binding"])
    shardmq("bindings", "remove", "files", pdfs, "--arg", "version=3", "--yes")
    for version in 2, 3:
        managed.publish("events", "file.new", b"%d" % version, headers={"version": version})
    assert managed.bodies(pdfs) == [b"2"]
    shardmq("exchanges", "delete", "events", "--yes")
    assert not managed.exists("events")


def test_connections_are_closed_by_label_or_by_user(managed, shardmq):
    shardmq("users", "add", "app", stdin="secret-of-app")
    shardmq("users", "grant", "app")
    with Logins(managed.server.url) as logins:
        params = logins.params("guest", "/")
        params.client_properties = {"connection_name": "billing"}
        labelled = pika.BlockingConnection(params)
        of_app = [logins.channel("app", "/").connection for _ in range(2)]
        assert sorted(row["USER"] for row in shardmq.table("connections")) == ["app", "app", "guest", "guest"]

        assert "closed 1 connection" in shardmq("connections", "close", "billing", "--reason", "go away", "--yes")
        assert "closed 2 connections" in shardmq("connections", "close", "--user", "app", "--reason=go away", "-y")
        for connection in labelled, *of_app:
            with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320.*go away"):
                connection.sleep(3)
    shardmq.fails("connections", "close", "absent", "--yes", saying=['no connection named "absent"'])
    assert managed.ready(managed.queue()) == 0


def test_user_from_first_login_to_last(managed, shardmq):
    shardmq("users", "add", "app", "--tag", "management", stdin="\ufefffirst pässword\r\n")
    shardmq.fails("users", "add", "app", stdin="other\n", saying=["already exists"])
    shardmq.fails("users", "add", "other", saying=["password", "missing"])
    shardmq("users", "grant", "app", "--configure", "^app")
    with Logins(managed.server.url) as logins:
        shardmq("users", "tags", "app", "monitoring", "policymaker")
        channel = logins.channel("app", "/", "first pässword")
        channel.queue_declare("app.jobs")
        with refused(403):
            channel.queue_declare("jobs")
        channel.connection.close()
        wire = logins.wire("app", "/", "first pässword")

        shardmq("users", "password", "app", stdin="secret-of-app\n")
        logins.expect_bad_login("app", "first pässword")
        assert shardmq.table("users", "--filter", "app") == [{"NAME": "app", "TAGS": "monitoring, policymaker"}]
        assert "^app" in shardmq("users", "show", "app")
        shardmq("users", "revoke", "app", "--yes")
        logins.expect_closed_vhost("app", "/")
        shardmq("users", "delete", "app", "--yes")
        wire.expect_connection_error(320, "user 'app' is deleted")
        logins.expect_bad_login("app")


def test_vhost_is_added_limited_and_deleted(managed, shardmq):
    shardmq("vhosts", "add", "shop/eu", "--description", "Orders")
    shardmq("vhosts", "add", "shop/eu", "--default-queue-type", "quorum")
    (row,) = shardmq.table("vhosts", "--filter", "shop")
    assert (row["DESCRIPTION"], row["QUEUE-TYPE"]) == ("Orders", "quorum")
    shardmq("users", "grant", "guest", "--vhost", "shop/eu")

    limits = shardmq.json("vhosts", "limits", "shop/eu", "--max-queues", "1")
    assert limits == {"max-connections": None, "max-queues": 1}
    shardmq("queues", "declare", "first", "--vhost", "shop/eu")
    with Logins(managed.server.url) as logins:
        with refused(406):
            logins.channel("guest", "shop/eu").queue_declare("second", durable=True)
        shardmq("vhosts", "limits", "shop/eu", "--max-queues", "none")
        logins.channel("guest", "shop/eu").queue_declare("second", durable=True)
    assert [len(shardmq.json("queues", *scope)) for scope in ([], ["--vhost", "/"], ["--vhost", "shop/eu"])] == [
        2,
        0,
        2,
    ]

    shardmq("vhosts", "delete", "shop/eu", "--yes")
    with Logins(managed.server.url) as logins:
        logins.expect_closed_vhost("guest", "shop/eu")


def test_policies_limit_a_live_queue(managed, shardmq):
    queue = managed.queue(name="jobs")

    def kept_of_five():
        managed.fill([queue], 5)
        return len(managed.bodies(queue))

    shardmq("policies", "set", "cap", "^jobs$", "max-length=3")
    assert kept_of_five() == 3
    shardmq("policies", "set", "cap", ".*", "max-length=2", "--operator")
    assert kept_of_five() == 2
    assert [(row["OPERATOR"], row["DEFINITION"]) for row in shardmq.table("policies")] == [
        ("false", "max-length=3"),
        ("true", "max-length=2"),
    ]
    shardmq("policies", "delete", "cap", "--operator", "--yes")
    assert kept_of_five() == 3
    shardmq("policies", "delete", "cap", "--yes")
    assert kept_of_five() == 5
