"""`serve --definitions`, the first user, and what becomes of passwords."""

import base64
import json

import pika
import pytest
from pika import spec

from accounts import (
    SAMPLE,
    SAMPLE_PASSWORDS,
    Logins,
    broker_with,
    definitions_flags,
    password_of,
    permission,
    refused,
    take,
    user,
)
from waiting import until

pytestmark = pytest.mark.time_limit(30)

SMALL = {
    "vhosts": [{"name": "v"}],
    "users": [user("ann")],
    "permissions": [permission("ann", "v")],
    "queues": [{"name": "q", "vhost": "v", "durable": True, "auto_delete": False, "arguments": {}}],
}


@pytest.fixture(scope="module")
def sample_url(shards, tmp_path_factory):
    with broker_with(json.loads(SAMPLE.read_bytes()), shards, tmp_path_factory.mktemp("sample")) as url:
        yield url


@pytest.fixture
def sample(sample_url, case_limit):
    with Logins(sample_url) as logins:
        yield logins


def check_sample_topology(logins):
    shop = logins.channel("ops-admin", "shop")
    for exchange, key, headers, queues in [
        ("orders", "vip", None, ["orders.priority"]),
        ("orders", "unknown", None, ["unrouted"]),
        ("amq.topic", "order.7.shipped", None, ["audit.log", "notify.sms", "notify.email"]),
        ("documents", "", {"format": "pdf", "version": 2, "signed": True}, ["documents.pdf", "documents.any"]),
    ]:
        shop.basic_publish(exchange, key, b"routed", pika.BasicProperties(headers=headers))
        assert [take(shop, queue) for queue in queues] == [[b"routed"]] * len(queues)
    shop.queue_declare("orders.priority", durable=True, arguments={"x-max-priority": 10})
    with refused(403, "internal"):
        shop.basic_publish("audit", "", b"")

    analytics = logins.channel("analytics-app", "analytics/eu")
    analytics.basic_publish("reports", "daily", b"report")
    assert take(analytics, "reports.täglich") == [b"report"]
    analytics.queue_declare("by-default", durable=True)
    analytics.queue_declare("by-default", durable=True, arguments={"x-queue-type": "quorum"})


def check_sample_permissions(logins):
    logins.channel("legacy-billing", "shop").basic_publish("payments", "nowhere", b"")
    logins.channel("analytics-app", "analytics/eu").basic_publish("clicks", "analytics-app.x", b"")
    with refused(403, "legacy-billing", "orders"):
        logins.channel("legacy-billing", "shop").basic_publish("orders", "new", b"")
    with refused(403, "analytics-app", "audit.x"):
        logins.channel("analytics-app", "analytics/eu").queue_declare("audit.x", durable=True)
    with refused(403, "shop-app", "refund.1"):
        logins.channel("shop-app", "shop").basic_publish("events", "refund.1", b"")
    with refused(403, "metrics", "unrouted"):
        logins.channel("metrics", "shop").basic_get("unrouted")
    logins.expect_closed_vhost("shop-app", "analytics/eu")


@pytest.mark.parametrize("name", SAMPLE_PASSWORDS)
def test_each_sample_user_logs_in_with_the_right_password_only(sample, name):
    vhost = "analytics/eu" if name == "analytics-app" else "shop"
    for _ in range(2):  # the second login may be a remembered one
        sample.channel(name, vhost)
    sample.expect_bad_login(name, password_of(name)[:-1])


@pytest.mark.parametrize("password", ["", "anything"])
def test_a_user_without_a_password_cannot_log_in_with_one(sample, password):
    sample.expect_bad_login("cert-only", password)


def test_a_refusal_does_not_tell_whether_the_user_exists(sample):
    sample.channel("shop-app", "shop")
    password = password_of("shop-app")
    assert sample.expect_bad_login("metrics", password) == sample.expect_bad_login("stranger", password)


def test_sample_topology(sample):
    check_sample_topology(sample)


def test_sample_permissions(sample):
    check_sample_permissions(sample)


def test_what_is_not_honoured_is_named_in_a_warning(new_server, tmp_path):
    definitions = json.loads(SAMPLE.read_bytes())
    definitions["parameters"].append({"component": "shovel", "vhost": "shop", "name": "to-archive", "value": {}})
    server = new_server(flags=definitions_flags(tmp_path, definitions)).start()
    warnings = json.dumps([entry for entry in server.log if entry["level"] == "WARN"])
    assert "to-archive" in warnings and "polic" not in warnings


@pytest.mark.parametrize("again", [False, True], ids=["without-the-file", "with-the-file"])
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_restart_keeps_everything(new_server, shards, end, again):
    server = new_server(shards=shards, flags=["--definitions", SAMPLE]).start()
    persistent = pika.BasicProperties(delivery_mode=2)
    with Logins(server.url) as logins:
        for vhost in "shop", "analytics/eu":
            logins.channel("ops-admin", vhost).basic_publish("", "dead-letters", vhost.encode(), persistent)
    getattr(server, end)()
    server.flags = server.flags if again else []
    with Logins(server.start().url) as logins:
        for vhost in "shop", "analytics/eu":
            assert take(logins.channel("ops-admin", vhost), "dead-letters") == [vhost.encode()]
        check_sample_topology(logins)
        check_sample_permissions(logins)
        logins.expect_bad_login("cert-only", "")


def test_a_later_file_changes_what_it_names_and_keeps_the_rest(new_server, tmp_path):
    proxy = {"users": [user("ann"), user("proxy", "impersonator")]}
    proxy["permissions"] = [permission("ann", "v"), permission("proxy", "v")]
    server = new_server(flags=definitions_flags(tmp_path, SMALL | proxy)).start()
    change = {"users": [{"name": "ann", "password": "changed", "tags": ""}]}
    server.flags = definitions_flags(tmp_path, change | {"permissions": [permission("ann", "v", read="")]})
    with Logins(server.restart().url) as logins:
        logins.expect_bad_login("ann")
        with refused(403, "read"):
            logins.channel("ann", "v", "changed").basic_get("q")
        logins.channel("proxy", "v").basic_publish("", "q", b"", pika.BasicProperties(user_id="ann"), mandatory=True)


def test_a_byte_order_mark_and_crlf_are_fine(new_server, tmp_path):
    path = tmp_path / "windows.json"
    path.write_text(json.dumps(SMALL, indent=2), encoding="utf-8-sig", newline="\r\n")
    with Logins(new_server(flags=["--definitions", path]).start().url) as logins:
        logins.channel("ann", "v").queue_declare("q", passive=True)


def test_a_missing_file_stops_start_up(new_server, tmp_path):
    new_server(flags=["--definitions", tmp_path / "absent.json"]).check_refusal_to_start("absent.json")


@pytest.mark.parametrize("content", [b"", b'{"users": [', b"\xff\xfe{}", b'{"users": 7}'])
def test_a_file_that_is_not_definitions_stops_start_up(new_server, tmp_path, content):
    path = tmp_path / "broken.json"
    path.write_bytes(content)
    new_server(flags=["--definitions", path]).check_refusal_to_start("broken.json")


QUEUE = SMALL["queues"][0]
BINDING = {"vhost": "v", "source": "amq.direct", "destination": "q", "destination_type": "queue", "routing_key": ""}

# The word that the error must have: (section, bad entry)
BAD_ENTRIES = {
    "rot13": ("users", {**user("odd"), "hashing_algorithm": "rot13"}),
    "garbled": ("users", {**user("garbled"), "password_hash": "not base64!"}),
    "(unclosed": ("permissions", permission("ann", "v", read="(unclosed")),
    "no-such-user": ("permissions", permission("no-such-user", "v")),
    "no-such-vhost": ("queues", {**QUEUE, "vhost": "no-such-vhost"}),
    "x-message-ttl": ("queues", {**QUEUE, "name": "odd", "arguments": {"x-message-ttl": "soon"}}),
    "no-such-type": ("exchanges", {**QUEUE, "name": "odd", "type": "no-such-type"}),
    "no-such-queue": ("bindings", {**BINDING, "destination": "no-such-queue", "arguments": {}}),
}


@pytest.mark.parametrize("word", BAD_ENTRIES)
def test_a_bad_entry_stops_start_up_and_changes_nothing(new_server, tmp_path, word):
    server = new_server(flags=definitions_flags(tmp_path, SMALL)).start()
    server.stop()
    changes = {"vhosts": [{"name": "added"}], "users": [user("bob")], "queues": [{**QUEUE, "name": "added"}]}
    changes["permissions"] = [permission("ann", "added")]
    section, entry = BAD_ENTRIES[word]
    changes.setdefault(section, []).append(entry)
    server.flags = definitions_flags(tmp_path, changes)
    server.check_refusal_to_start(word)
    server.flags = []
    with Logins(server.start().url) as logins:
        logins.expect_bad_login("bob")
        logins.expect_closed_vhost("ann", "added")
        channel = logins.channel("ann", "v")
        assert take(channel, "q") == []
        with refused(404):
            channel.queue_declare("added", passive=True)


def test_there_is_no_guest_if_the_file_has_users(new_server, tmp_path):
    server = new_server(flags=definitions_flags(tmp_path, SMALL))
    for _ in range(2):
        with Logins(server.start().url) as logins:
            logins.expect_bad_login("guest")
        server.stop()
        server.flags = []


def test_there_is_a_guest_if_the_file_has_no_users(new_server, tmp_path):
    server = new_server(flags=definitions_flags(tmp_path, {"vhosts": [{"name": "v"}]})).start()
    with Logins(server.url) as logins:
        logins.channel("guest", "/").queue_declare("q", durable=True)


@pytest.mark.parametrize(
    "options",
    [
        {"flags": ["--default-user", "owner", "--default-password", password_of("owner")]},
        {"env": {"SHARDMQ_DEFAULT_USER": "owner", "SHARDMQ_DEFAULT_PASSWORD": password_of("owner")}},
    ],
    ids=["flags", "environment"],
)
def test_the_default_user_replaces_guest_on_the_first_start_only(new_server, options):
    server = new_server(**options)
    for later_flags in [], ["--default-user", "late", "--default-password", password_of("late")], []:
        with Logins(server.start().url) as logins:
            logins.channel("owner", "/").queue_declare("q", durable=True)
            logins.expect_bad_login("guest")
            logins.expect_bad_login("late")
        server.stop()
        server.flags, server.env = later_flags, {}


@pytest.mark.parametrize("source", ["file", "flags"])
def test_passwords_reach_neither_the_log_nor_the_data_folder(new_server, tmp_path, source):
    right, wrong, renewed = "the-right-password", "a-mistyped-password", "a-renewed-secret"
    flags = ["--default-user", "ann", "--default-password", right]
    if source == "file":
        users = [{"name": "ann", "password": right, "tags": []}]
        everything = {"vhosts": [{"name": "/"}], "users": users, "permissions": [permission("ann", "/")]}
        flags = definitions_flags(tmp_path, everything)
    server = new_server(flags=flags, env={"RUST_LOG": "trace"}).start()
    with Logins(server.url) as logins:
        logins.expect_bad_login("ann", wrong)
        logins.expect_bad_login("stranger", wrong)
        wire = logins.wire("ann", "/", handshake=False)
        fields = {"LOGIN": "ann", "PASSWORD": right}
        table = wire.table({key: b"S" + len(text).to_bytes(4, "big") + text.encode() for key, text in fields.items()})
        wire.log_in(mechanism="AMQPLAIN", response=table[4:])
        wire.start_ok(response=f"\0ann\0{right}")  # out of turn, so the broker has something to complain about
        wire.expect_refusal()
        wire = logins.wire("ann", "/", right)
        wire.send(spec.Connection.UpdateSecret(renewed, "renewal"), channel=0)
        until(lambda: wire.poll(0.1))
    server.stop()
    stored = b"".join(path.read_bytes() for path in server.data_dir.rglob("*") if path.is_file())
    assert b"ann" in stored
    for secret in right.encode(), wrong.encode(), renewed.encode():
        as_numbers = str(list(secret))[1:-1].encode()  # how Rust prints a byte slice
        for form in secret, secret.hex().encode(), base64.b64encode(secret), as_numbers:
            assert form not in server.output.encode()
            assert form not in stored


def test_a_bad_file_s_password_is_not_logged(new_server, tmp_path):
    users = [{"name": "ann", "password": "the-right-password", "tags": 7}]
    server = new_server(flags=definitions_flags(tmp_path, {"users": users}), env={"RUST_LOG": "trace"})
    server.check_refusal_to_start()
    assert "the-right-password" not in server.output
