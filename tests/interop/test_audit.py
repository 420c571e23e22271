"""The audit log, and the recent events that the HTTP API shows."""

import json
import socket
from base64 import b64encode
from urllib.parse import urlsplit

import pytest
from pika import spec

from accounts import Logins, definitions_flags, password_of, user
from auditing import lines, logged
from cluster import SETTLE_S
from manage import Commands
from management import EVERYTHING, Api, Site, escape, message
from operating import Operator
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no audit log")

SECRET = "not-for-any-log"


def details(line):
    return json.loads(line["details"])


def test_amqp_changes_and_purges_are_logged_with_user_and_address(site):
    name = site.user()
    wire, own = site.wire_as(name), {"user": name, "vhost": site.vhost}
    for _ in range(2):
        wire.call(spec.Exchange.Declare(exchange="x", type="topic"), spec.Exchange.DeclareOk)
        wire.call(spec.Queue.Declare(queue="q", durable=True, arguments={"x-max-length": 5}), spec.Queue.DeclareOk)
        wire.call(spec.Queue.Bind(queue="q", exchange="x", routing_key="k"), spec.Queue.BindOk)
    site.fill(["q"], 3)
    wire.call(spec.Queue.Purge(queue="q"), spec.Queue.PurgeOk)
    site.fill(["q"], 2)
    for _ in range(2):
        wire.call(spec.Queue.Delete(queue="q"), spec.Queue.DeleteOk)
        wire.call(spec.Exchange.Delete(exchange="x"), spec.Exchange.DeleteOk)

    events = site.api.get("events", name=name)
    assert [(it["event"], it["name"]) for it in reversed(events) if it["user"] == name] == [
        ("exchange.created", "x"),
        ("queue.created", "q"),
        ("binding.created", None),
        ("queue.purged", "q"),
        ("queue.deleted", "q"),
        ("exchange.deleted", "x"),
    ]
    own["peer"] = wire.address
    assert details(logged(site.server, "queue.created", **own))["arguments"] == {"x-max-length": 5}
    assert details(logged(site.server, "binding.created", **own))["routing_key"] == "k"
    assert details(logged(site.server, "queue.purged", **own))["messages"] == 3
    assert details(logged(site.server, "queue.deleted", **own))["messages"] == 2


def test_a_queue_that_goes_by_itself_is_logged_with_the_reason(new_site):
    site = new_site()
    wire = site.wire()
    wire.call(spec.Queue.Declare(queue="exclusive", exclusive=True), spec.Queue.DeclareOk)
    wire.call(spec.Queue.Declare(queue="auto-delete", auto_delete=True), spec.Queue.DeclareOk)
    wire.call(spec.Queue.Declare(queue="x-expires", arguments={"x-expires": 50}), spec.Queue.DeclareOk)
    wire.consume("auto-delete")
    wire.close()
    for reason in "exclusive", "auto-delete", "x-expires":
        assert details(logged(site.server, "queue.deleted", vhost=site.vhost, name=reason))["reason"] == reason
    assert len(lines(site.server, "queue.deleted", vhost=site.vhost)) == 3


def test_http_requests_are_logged_without_secrets(site):
    admin, viewer, new = site.user("administrator"), site.user("management"), f"{site.vhost}-new"
    api, hashed = site.api_for(admin), user(new)
    api.put(f"users/{new}", {"password": SECRET, "tags": "monitoring"})
    api.put(f"users/{new}", hashed)
    api.put(f"permissions/{{v}}/{new}", {**EVERYTHING, "read": "^r"})
    api.put("global-parameters/{v}", {"value": {"uri": SECRET}})
    for queue in "q", "other":
        api.put(f"queues/{{v}}/{queue}", {"durable": True})
    api.post("exchanges/{v}/amq.default/publish", message("q", SECRET))
    api.post("queues/{v}/q/move", {"to": "other", "note": SECRET}, search=SECRET, force="true")
    ids = [it["id"] for it in api.get("queues/{v}/other/messages")]
    api.post("queues/{v}/other/messages/move", {"to": "q", "ids": ids})
    api.delete("queues/{v}/q/contents")
    api.put("queues/{v}/q/pause")
    api.refused(400, "PUT", f"users/{new}", {"password": [SECRET]})
    site.api_for(viewer).refused(401, "DELETE", f"users/{new}")
    for path in "global-parameters/{v}", f"users/{new}":
        api.delete(path)

    server, refusal = site.server, {"method": "DELETE", "path": f"/api/users/{new}", "status": 401}
    assert logged(server, "user.deleted", user=admin, name=new)["peer"].startswith("127.0.0.1:")
    assert [details(it)["tags"] for it in lines(server, "user.tags.set", name=new)] == [["monitoring"], []]
    assert lines(server, "user.password.changed", user=admin, name=new)
    assert details(logged(server, "permission.created", user=admin))["read"] == "^r"
    assert details(logged(server, "queue.purged", user=admin, name="q"))["messages"] == 1
    assert details(logged(server, "http.request", user=viewer)) == refusal
    events = [it for it in api.get("events", name=admin) if it["event"] == "http.request" and it["user"] == admin]
    requests = {(it["details"]["path"].rpartition("/")[2], it["details"]["status"]) for it in events}
    assert len(events) == 13 and {("pause", 204), ("contents", 204), (new, 400)} <= requests
    options = [it["details"]["options"] for it in events if "options" in it["details"]]
    assert options == [{"to": "q", "ids": ids}, {"force": True, "to": "other"}]
    for secret in SECRET, hashed["password_hash"], password_of(admin):
        assert secret not in server.output + json.dumps(api.get("events"))
    site.api_for(viewer).refused(401, "GET", "events")
    assert site.api_for(site.user("monitoring")).get("events", name=new)


def test_whatever_copies_password_hashes_or_loads_definitions_is_logged(new_server, tmp_path):
    flags = definitions_flags(tmp_path, {"users": [user("guest", "administrator")]})
    server = new_server(flags=flags).start()
    assert details(logged(server, "definitions.loaded")) == {"path": str(flags[-1])}
    api = Api(server.http_url)
    api.get("definitions")
    api.get("definitions/%2F")
    Commands(server.http_url)("backup", tmp_path / "backup")
    assert logged(server, "backup.started", user="guest")["peer"].startswith("127.0.0.1:")
    assert [it.get("vhost") for it in lines(server, "definitions.exported", user="guest")] == [None, "/"]


def test_a_change_that_is_made_after_its_request_timed_out_keeps_its_user(new_cluster):
    cluster = new_cluster(2, peer_timeout="4s").start()
    operator = Operator(cluster)
    operator.expect(1, "cluster", feature_level=2)
    (leader,) = (id for id, leads in operator.nodes(1, "catalog_leader").items() if leads)
    api, follower = operator.api(leader), cluster[cluster.others(leader)[0]]
    api.get("whoami")
    follower.freeze()
    api.refused(503, "PUT", "users/late", {"tags": "administrator"})
    follower.thaw()
    created = cluster[leader].wait_for_log(seconds=SETTLE_S, event="user.created", name="late")
    assert created["user"] == "guest" and created["peer"].startswith("127.")


def test_a_request_is_logged_though_its_client_leaves(site):
    name = site.user("administrator")
    login, url = b64encode(f"{name}:{password_of(name)}".encode()).decode(), urlsplit(site.http_url)
    head = f"PUT /api/vhosts/left HTTP/1.1\r\nHost: localhost\r\nAuthorization: Basic {login}\r\n"
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(f"{head}Content-Length: 9\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in client.recv(100)
    assert details(logged(site.server, "http.request", user=name))["path"] == "/api/vhosts/left"


def test_failed_logins_name_only_users_that_exist(new_site):
    site = new_site()
    name, outsider, start = site.user("management"), site.user(permissions=None), len(site.server.log)
    with Logins(site.server.url) as logins:
        logins.expect_bad_login(name, SECRET)
        logins.expect_bad_login(SECRET, "typed in the wrong order")
        logins.expect_closed_vhost(outsider, site.vhost)
    site.api_for((name, SECRET)).refused(401, "GET", "overview")
    site.api_for((SECRET, "typed in the wrong order")).refused(401, "GET", "overview")
    site.api_for(None).refused(401, "GET", "overview", headers={"Authorization": f"Bearer {SECRET}"})
    site.api_for(None).refused(401, "GET", "overview")
    site.api.put("queues/{v}/last", {"durable": True})
    logged(site.server, "queue.created", vhost=site.vhost, name="last")

    failures = [it for it in site.server.log[start:] if it.get("event") == "user.authentication.failure"]
    assert [(it.get("user"), details(it)["auth_mechanism"]) for it in failures] == [
        (name, "PLAIN"),
        (None, "PLAIN"),
        (name, "HTTP Basic"),
        (None, "HTTP Basic"),
        (None, "HTTP Bearer"),
    ]
    assert all(it["peer"].startswith("127.0.0.1:") for it in failures)
    assert logged(site.server, "connection.refused", user=outsider)["vhost"] == site.vhost
    assert SECRET not in site.server.output + json.dumps(site.api.get("events"))


def test_names_stay_text_in_the_text_log(new_server):
    server = new_server(log_format="text").spawn()
    ready = until(lambda: next((line for line in server.lines if " ready " in line), None))
    address = next(word for word in ready.split() if word.startswith("http=")).removeprefix("http=").strip('"')
    hostile = 'a\n INFO audit user="root"\x1b[2J\x9b\u202e\u2028'
    api = Api(f"http://{address}")
    api.put(f"vhosts/{escape(hostile)}", {"description": hostile, "tags": ["t" * 2000]})
    server.stop()
    (created,) = (line for line in server.lines if 'event="vhost.created"' in line)
    assert server.output.isascii() and all(line.isprintable() for line in server.lines)
    assert 'user="root"' not in server.output
    shown = json.loads(created.partition(" details=")[2])
    assert (shown["description"], shown["truncated"]) == (hostile, True)


def test_churn_and_a_login_flood_are_limited_and_hide_no_other_change(new_server):
    site, rounds = Site(new_server(shards=2).start()), 1500
    site.queue(name="precious")
    site.ch.queue_delete("precious")
    wire = site.wire()
    for _ in range(rounds):
        wire.send(spec.Exchange.Declare(exchange="churn", nowait=True))
        wire.send(spec.Exchange.Delete(exchange="churn", nowait=True))
    wire.flush()
    until(lambda: wire.poll(0) or len(lines(site.server, "exchange.deleted")) >= 1000, 30)
    wire.barrier()
    stranger = site.api_for(None)
    for _ in range(300):
        stranger.refused(401, "GET", "overview", headers={"Authorization": "Bearer wrong"})
    name = site.user("administrator")
    site.ch.exchange_declare("last")
    site.api_for(name).put("exchanges/{v}/of-another-user", {"type": "direct"})

    recent = site.api.get("events")
    assert len(recent) == 1000
    kept = {(it["event"], it["name"]) for it in recent}
    assert {("queue.deleted", "precious"), ("user.created", name), ("exchange.created", "of-another-user")} <= kept
    site.disconnect()
    site.server.stop()
    summaries = [details(it) for it in lines(site.server, "audit.suppressed")]
    for event, total in ("exchange.deleted", rounds), ("user.authentication.failure", 300):
        suppressed = sum(it["count"] for it in summaries if it["like"] == event)
        assert suppressed > 0 and len(lines(site.server, event)) + suppressed == total
    assert lines(site.server, "exchange.created", user=name)
