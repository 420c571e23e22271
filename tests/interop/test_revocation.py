"""Access ends with its permission, its tag, its password or its user."""

import http.client
import json
import select
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from pika import spec

from accounts import Logins, password_of, permission, user
from client import numbered
from cluster import CUT_OFF, LOCAL
from features import QUORUM
from management import EVERYTHING, TAKE, Api
from waiting import QUIET_S, until

pytestmark = pytest.mark.shardmq_only("RabbitMQ 4.2.5 checks a permission only when an operation begins")

NARROWED = {**EVERYTHING, "read": "^other$"}


def bearer(api):
    return {"Authorization": f"Bearer {api.post('login', {})['token']}"}


@pytest.mark.parametrize("method, body", [("PUT", NARROWED), ("DELETE", None)], ids=["narrowed", "removed"])
def test_consumers_end_with_the_read_permission(site, method, body):
    name, queues = site.user(), site.queues()
    wires = [site.wire_as(name) for _ in queues]
    for wire, queue in zip(wires, queues, strict=True):
        wire.consume(queue)
        site.publish("", queue, b"before")
        wire.deliveries(1)
    site.api.call(method, f"permissions/{{v}}/{name}", body)
    for wire, queue in zip(wires, queues, strict=True):
        site.publish("", queue, b"after")
        wire.expect_channel_error(403, "read access", queue, name)
        assert site.marked(queue) == [(b"before", True), (b"after", False)]


def test_only_channels_that_have_lost_something_are_closed(site):
    name = site.user()
    wire = site.wire_as(name)
    site.fill([site.queue(name="q")], 1)
    wire.get("q")
    wire.open_channel(2)
    wire.consume(site.queue(name="other"), channel=2)
    wire.consume("amq.rabbitmq.reply-to", channel=2, no_ack=True)
    site.api.put(f"permissions/{{v}}/{name}", NARROWED)
    wire.expect_channel_error(403, "'q'")
    site.publish("", "other", b"allowed")
    assert wire.expect(spec.Basic.Deliver).body == b"allowed"
    assert site.bodies("q") == [b"0"]


def test_direct_replies_end_with_access_to_the_vhost(site):
    name = site.user()
    wire = site.wire_as(name)
    wire.consume("amq.rabbitmq.reply-to", no_ack=True)
    site.api.delete(f"permissions/{{v}}/{name}")
    wire.expect_channel_error(403, "vhost")


@pytest.mark.parametrize("lost", ["write", "topic", "read"])
def test_open_transaction_is_rolled_back(site, lost):
    name = site.user()
    wire = site.wire_as(name)
    site.fill([site.queue(name="q", bind="amq.topic", key="#")], 1)
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    wire.ack(wire.get("q"))
    wire.publish("amq.topic", "open", b"uncommitted", headers={"BCC": ["secret"]})
    wire.barrier()
    if lost == "topic":
        site.api.put(f"topic-permissions/{{v}}/{name}", {"exchange": "amq.topic", "write": "^open$", "read": ".*"})
    else:
        site.api.put(f"permissions/{{v}}/{name}", {**EVERYTHING, lost: ""})
    wire.send(spec.Tx.Commit())
    wire.expect_channel_error(403, lost)
    assert site.bodies("q") == [b"0"]


def test_impersonator_tag_ends_for_open_connections(site):
    name = site.user("impersonator")
    wire = site.wire_as(name)
    wire.publish("", site.queue(name="q"), b"before", user_id="another")
    wire.barrier()
    site.api.put(f"users/{name}", user(name))
    wire.publish("", "q", b"after", user_id="another")
    wire.expect_channel_error(406, "user_id")
    assert site.bodies("q") == [b"before"]


def test_user_made_anew_inherits_no_login(site):
    name = site.user("management")
    account, token = site.api.get(f"users/{name}"), bearer(site.api_for(name))
    half_open = site.wire_as(name, handshake=False)
    half_open.log_in()
    site.api.delete(f"users/{name}")
    site.api.post("definitions", {"users": [account], "permissions": [permission(name, site.vhost)]})
    assert site.api_for(None).status("GET", "whoami", headers=token) == 401
    half_open.send(spec.Connection.TuneOk(2047, half_open.frame_max, 0), channel=0)
    half_open.send(spec.Connection.Open(site.vhost), channel=0)
    half_open.expect_connection_error(530, "deleted")
    site.wire_as(name).barrier()


def test_put_without_a_password_revokes_it(site):
    name = site.user("management")
    api = site.api_for(name)
    token = bearer(api)
    assert site.api.status("PUT", f"users/{name}", {"tags": "management"}) == 204
    assert (api.status("GET", "whoami"), site.api_for(None).status("GET", "whoami", headers=token)) == (401, 401)
    assert site.api.get(f"users/{name}")["password_hash"] == ""
    with Logins(f"amqp://{site.params.host}:{site.params.port}") as logins:
        logins.expect_bad_login(name)


def test_request_is_checked_again_once_its_body_is_in(site):
    name = site.user("administrator")
    body = json.dumps(user(name, "administrator")).encode()
    link = http.client.HTTPConnection(urlsplit(site.http_url).netloc)
    headers = {**bearer(site.api_for(name)), "Content-Length": str(len(body)), "Expect": "100-continue"}
    link.request("PUT", f"/api/users/{name}", headers=headers)
    assert b"100 Continue" in link.sock.recv(1000)
    site.api.put(f"users/{name}", user(name, "management"))
    link.send(body)
    assert link.getresponse().status == 401
    link.close()
    assert site.api.get(f"users/{name}")["tags"] == ["management"]


def test_running_move_stops(new_site):
    """The limit on file size holds the move in its first batch, and leaves the catalog's small file alone."""
    site, bodies = new_site(), [body.ljust(4096) for body in numbered(5000)]
    name = site.user("management")
    # The target may be on another shard, whose journal must be beyond the limit too.
    earlier = bodies[:1100]
    site.store([site.queue(name="to")], earlier)
    site.store([site.queue(name="q")], bodies)

    def is_quiet():
        size = site.folder.message_bytes()
        time.sleep(2 * QUIET_S)
        return site.folder.message_bytes() == size

    # A journal notes its last sync a little later, and that write must not block the publishers before the move.
    until(is_quiet)
    site.server.limit_file_size(4 << 20)
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(site.api_for(name).post, "queues/{v}/q/move", {"to": "to"})
        site.server.wait_for_log(message="blocking publishers")
        site.api.put(f"permissions/{{v}}/{name}", NARROWED)
        site.server.limit_file_size()
        answer = response.result()
    assert answer["left"] > 0 and "the user may no longer move these messages" in answer["reasons"]
    assert (site.ready("to"), site.ready("q")) == (len(earlier) + answer["moved"], len(bodies) - answer["moved"])


def add_account(api, account):
    api.post("definitions", {"users": [account], "permissions": [permission(account["name"], "/")]})


def test_consumers_and_waiting_gets_end_in_a_cluster(cluster):
    api, broker, elsewhere = Api(cluster[1].http_url), cluster.broker(1), cluster.broker(3)
    add_account(api, user("app"))
    queues, slow = [broker.queue({**kind, **LOCAL}) for kind in ({}, QUORUM)], elsewhere.queue(LOCAL)
    elsewhere.fill([slow], 1)
    with Logins(cluster[2].url) as logins, ThreadPoolExecutor(1) as pool:
        wires, getter = [logins.wire("app", "/") for _ in queues], logins.wire("app", "/")
        for wire, queue in zip(wires, queues, strict=True):
            wire.consume(queue, no_ack=True)
        getter.open_channel(2)
        cluster[3].freeze()
        getter.send(spec.Basic.Get(queue=slow, no_ack=True))
        getter.barrier(channel=2)
        change = pool.submit(api.put, "permissions/%2F/app", NARROWED)
        for wire in wires:
            wire.expect_channel_error(403, "read access")
        cluster[3].thaw()
        change.result()
        getter.expect_channel_error(403, slow)
    broker.fill(queues, 1)
    assert [broker.bodies(queue) for queue in [*queues, slow]] == [[b"0"]] * 3


@pytest.mark.parametrize("ackmode", ["ack_requeue_false", "ack_requeue_true"])
def test_waiting_http_get_hands_out_nothing(cluster, ackmode):
    api, elsewhere = Api(cluster[1].http_url), cluster.broker(3)
    add_account(api, user("app", "management"))
    queue, own = elsewhere.queue(LOCAL), Api(cluster[1].http_url, ("app", password_of("app")))
    elsewhere.fill([queue], 1)
    link, token = http.client.HTTPConnection(urlsplit(api.url).netloc), bearer(own)
    cluster[3].freeze()
    link.request("POST", f"/api/queues/%2F/{queue}/get", json.dumps({**TAKE, "ackmode": ackmode}), token)
    own.get("whoami")
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(api.put, "permissions/%2F/app", NARROWED)
        until(lambda: api.get("permissions/%2F/app")["read"] == NARROWED["read"])
        assert not select.select([link.sock], [], [], 0)[0], "the get has not waited for its queue"
        cluster[3].thaw()
        change.result()
    assert link.getresponse().status == 401
    link.close()
    assert elsewhere.marked(queue) == [(b"0", False)]


@pytest.mark.parametrize("filler", [0, 4], ids=["log", "image"])
def test_node_that_misses_a_deletion_still_closes_the_old_connections(new_cluster, filler):
    cluster = new_cluster(proxied=True).start()
    api, account = Api(cluster[1].http_url), user("app")
    for each in account, user("other"):
        add_account(api, each)
    with Logins(cluster[3].url) as logins:
        old, other, guest = (logins.wire(name, "/") for name in ("app", "other", "guest"))
        cluster.partition(3)
        cluster[3].wait_for_log(message=CUT_OFF)
        api.delete("users/app")
        add_account(api, account)
        api.put("users/other", {"password": "changed"})
        # The log keeps about a mebibyte for a node that is out of reach.
        for number in range(filler):
            api.put("global-parameters/filler", {"value": str(number) * 900_000})
        cluster.heal()
        old.expect_connection_error(320, "deleted")
        other.barrier()
        guest.barrier()
        logins.wire("app", "/", password_of("app")).barrier()
