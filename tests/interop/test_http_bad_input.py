"""Malformed and oversized requests get a 4xx that names the cause, and change nothing."""

import http.client
import socket
from urllib.parse import urlsplit

import pytest

from management import EVERYTHING, TAKE, message
from waiting import WAIT_S

PUBLISH = "exchanges/{v}/amq.default/publish"
TAKING_JSON = [
    ("PUT", "queues/{v}/new"),
    ("PUT", "exchanges/{v}/new"),
    ("PUT", "vhosts/{v}-new"),
    ("PUT", "users/{v}"),
    ("PUT", "permissions/{v}/guest"),
    ("PUT", "topic-permissions/{v}/guest"),
    ("PUT", "policies/{v}/p"),
    ("PUT", "operator-policies/{v}/p"),
    ("PUT", "vhost-limits/{v}/max-queues"),
    ("PUT", "user-limits/guest/max-channels"),
    ("PUT", "global-parameters/{v}"),
    ("PUT", "cluster-name"),
    ("POST", "bindings/{v}/e/amq.direct/q/q"),
    ("POST", PUBLISH),
    ("POST", "queues/{v}/q/get"),
    ("POST", "queues/{v}/q/move"),
    ("POST", "queues/{v}/q/redrive"),
    ("POST", "queues/{v}/q/convert"),
    ("POST", "exchanges/{v}/amq.direct/explain"),
    ("POST", "definitions"),
    ("POST", "definitions/{v}"),
]

pytestmark = pytest.mark.shardmq_only("RabbitMQ answers much of this with a 500")


@pytest.fixture
def api(site):
    site.fill([site.queue(name="q")], 1)
    before = site.everything()
    yield site.api
    assert (site.everything(), site.ready("q")) == (before, 1)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    "body",
    [b"{", b'{"a": 1} x', b"[]", b"7", b"null", b'{"a": "\xff"}', b"[" * 100_000, b"durable=true"],
    ids=lambda body: repr(body[:12]),
)
def test_body_that_is_no_json_object(api, body):
    statuses = {route: api.status(*route, body) for route in TAKING_JSON}
    assert {route: status for route, status in statuses.items() if status != 400} == {}


def test_syntax_error_is_located(api):
    api.refused(400, "POST", "definitions", b'{\r\n"queues": [\r\n,]}', "line 3")


@pytest.mark.parametrize(
    "method, path, body, word",
    [
        ("PUT", "queues/{v}/new", {"durable": "perhaps"}, "durable"),
        ("PUT", "queues/{v}/new", {"arguments": "none"}, "arguments"),
        ("PUT", "queues/{v}/new", {"arguments": {"k" * 256: 1}}, "255"),
        ("PUT", "queues/{v}/new", {"arguments": nested(100)}, "nest"),
        ("PUT", "queues/{v}/" + "n" * 256, {}, "255"),
        ("PUT", "queues/{v}/%FF", {}, "UTF-8"),
        ("PUT", "exchanges/{v}/" + "n" * 256, {"type": "direct"}, "255"),
        ("PUT", "vhosts/" + "n" * 256, {}, "255"),
        ("PUT", "vhosts/{v}", {"default_queue_type": "fancy"}, "fancy"),
        ("PUT", "users/{v}", {"password": "p", "tags": 7}, "tags"),
        ("PUT", "users/{v}", {"password_hash": "!", "tags": ""}, "hash"),
        ("PUT", "permissions/{v}/guest", {"configure": "", "write": ""}, "read"),
        ("PUT", "permissions/{v}/guest", {**EVERYTHING, "read": "(unclosed"}, "(unclosed"),
        ("PUT", "policies/{v}/p", {"pattern": "", "definition": {"max-lenght": 1}}, "max-lenght"),
        ("PUT", "parameters/shovel/{v}/s", {"value": {}}, "shovel"),
        ("POST", "bindings/{v}/e/amq.direct/q/q", {"routing_key": "k" * 256}, "255"),
        ("POST", PUBLISH, {"routing_key": "q"}, "payload"),
        ("POST", PUBLISH, {**message("q", "!"), "payload_encoding": "base64"}, "base64"),
        ("POST", PUBLISH, {**message("q"), "payload_encoding": "rot13"}, "rot13"),
        ("POST", PUBLISH, message("k" * 256), "255"),
        ("POST", PUBLISH, message("q", priority=256), "priority"),
        ("POST", PUBLISH, message("q", message_id="i" * 256), "255"),
        ("POST", PUBLISH, message("q", headers={"CC": "q"}), "CC"),
        ("POST", PUBLISH, message("q", headers=nested(100)), "nest"),
        ("POST", PUBLISH, message("q", headers={"big": "h" * 200_000}), "properties"),
        ("POST", "queues/{v}/q/get", {**TAKE, "ackmode": "maybe"}, "maybe"),
        ("POST", "queues/{v}/q/get", {**TAKE, "count": -1}, "count"),
        ("POST", "queues/{v}/q/get", {**TAKE, "encoding": "rot13"}, "rot13"),
        ("GET", f"health/checks/certificate-expiration/{2**64 - 1}s/1000000000ns", None, "too large"),
        ("POST", "definitions", {"queues": {"name": "q"}}, "queues"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_value_is_named(api, method, path, body, word):
    assert word in str(api.refused(400, method, path, body))


def test_largest_message_can_be_published_and_no_larger(site):
    site.queue(name="q")
    response = site.api.send("POST", PUBLISH, message("q", "m" * ((16 << 20) + 1)))
    assert response.status_code == 400 and str(16 << 20) in response.text
    site.api.post(PUBLISH, message("q", "m" * (16 << 20)))
    assert site.api.get("queues/{v}/q")["message_bytes"] == 16 << 20


@pytest.mark.parametrize(
    "method, path, limit", [("PUT", "queues/{v}/new", 1), ("POST", PUBLISH, 32), ("POST", "definitions", 128)]
)
def test_oversized_body_is_refused_by_its_announced_length(site, api, method, path, limit):
    connection = http.client.HTTPConnection(urlsplit(site.http_url).netloc, timeout=WAIT_S)
    headers = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Length": str((limit << 20) + 1)}
    connection.request(method, "/api/" + path.replace("{v}", site.vhost), headers=headers)
    response = connection.getresponse()
    assert (response.status, f"{limit} MiB" in response.read().decode()) == (413, True)
    connection.close()


def test_oversized_body_of_unknown_length_is_refused(site, api):
    chunks = iter([b"{", b" " * (1 << 20), b"}"])
    assert api.session.put(f"{site.http_url}/api/queues/{site.vhost}/new", data=chunks).status_code == 413


@pytest.mark.parametrize("value", ["Basic", "Basic !!", "Basic Z3Vlc3Q=", "Basic /zr/", "Bearer ", "Digest x"])
def test_malformed_login_is_a_401(site, value):
    assert site.api_for(None).status("GET", "whoami", headers={"Authorization": value}) == 401


def test_garbage_and_half_sent_requests_hold_up_no_one(site, api):
    address = urlsplit(site.http_url)
    starts = [
        b"AMQP\x00\x00\x09\x01",
        bytes(range(256)),
        b"GET /api/over",
        b"PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    ]
    sockets = [socket.create_connection((address.hostname, address.port), WAIT_S) for _ in starts]
    for sock, start in zip(sockets, starts):
        sock.sendall(start)
    assert site.api_for(site.login).get("whoami")["name"] == "guest"
    for sock in sockets:
        sock.close()


@pytest.mark.shardmq_only("RabbitMQ reads the bodies that it refuses")
@pytest.mark.parametrize("method, path", [("PUT", "queues/%2F/q"), ("POST", "overview"), ("POST", "no-such-route")])
def test_refusal_before_the_body_says_that_the_connection_ends(site, method, path):
    connection = http.client.HTTPConnection(urlsplit(site.http_url).netloc, timeout=WAIT_S)
    connection.request(method, f"/api/{path}", headers={"Content-Length": "2"})
    response = connection.getresponse()
    assert (response.status // 100, response.getheader("Connection")) == (4, "close")


@pytest.mark.parametrize("path", ["/api/health/checks/is-in-service", "/metrics"])
def test_route_that_needs_no_login_waits_for_no_body(site, path):
    connection = http.client.HTTPConnection(urlsplit(site.http_url).netloc, timeout=WAIT_S)
    connection.request("GET", path, headers={"Content-Length": "1000000"})
    assert connection.getresponse().status == 200
    connection.close()


def test_get_of_very_many_empty_messages_is_bounded(site):
    queue, wire, most = site.queue(name="q"), site.wire(), 32 << 10
    for _ in range(most + 1):
        wire.publish("", queue, b"")
    wire.flush()
    site.expect("queues/{v}/q", messages=most + 1)
    assert len(site.api.post("queues/{v}/q/get", {"count": 2**32 - 1, "ackmode": "ack_requeue_true"})) == most
