"""Declaring, binding and deleting over HTTP, and the health checks."""

import pytest
from pika import spec

from management import EVERYTHING, TAKE, escape, message, names, pick

DURABLE = {"durable": True}


@pytest.mark.parametrize(
    "path, body, change",
    [
        ("queues/{v}/q", {**DURABLE, "arguments": {"x-max-length": 1}}, {"arguments": {"x-max-length": 2}}),
        ("exchanges/{v}/x", {"type": "topic", "internal": True, "auto_delete": True}, {"type": "direct"}),
    ],
)
def test_put_creates_then_agrees_then_refuses_a_difference(site, path, body, change):
    assert [site.api.status("PUT", path, body) for _ in range(2)] == [201, 204]
    site.api.refused(400, "PUT", path, {**body, **change}, "inequivalent")
    assert site.api.status("DELETE", path) == 204
    for method in "GET", "DELETE":
        site.api.refused(404, method, path)


def test_amqp_clients_agree_with_what_http_declared(site):
    arguments = {"x-message-ttl": 60000, "x-max-priority": 5, "x-single-active-consumer": True}
    site.api.put("queues/{v}/q", {**DURABLE, "arguments": arguments})
    site.api.put("exchanges/{v}/x", {"type": "headers", "durable": "true", "auto_delete": "false"})
    site.ch.queue_declare("q", passive=True)
    site.queue(arguments, name="q")
    site.exchange("headers", name="x", durable=True)
    site.api.post("bindings/{v}/e/x/q/q", {"arguments": {"x-match": "all", "n": 7, "on": True}})
    site.publish("x", "", b"match", headers={"n": 7, "on": True})
    site.publish("x", "", b"other", headers={"n": 8, "on": True})
    assert site.bodies("q") == [b"match"]


@pytest.mark.parametrize(
    "name", ["a/b", "a b+c", "100%", "a%2Fb", "täglich ✓", "a?b#c", '<b>"x"</b>', "get", "n" * 255]
)
def test_any_name_goes_through_a_path(site, name):
    site.api.put(f"queues/{{v}}/{escape(name)}", DURABLE)
    site.publish("", name, b"m")
    assert names(site.api.get("queues/{v}")) == [name]
    assert site.api.post(f"queues/{{v}}/{escape(name)}/get", TAKE)[0]["payload"] == "m"


@pytest.mark.parametrize("kind", ["q", "e"])
def test_each_binding_has_a_key_that_finds_and_deletes_it(site, kind):
    site.exchange("topic", name="x")
    site.exchange("topic", name="to")
    site.queue(name="to")
    path = f"bindings/{{v}}/e/x/{kind}/to"
    for key, arguments in ("", {}), ("~", {}), ("a.#/ b_%+", {}), ("k", {}), ("k", {"n": 1}), ("k", {"n": 2}):
        assert site.api.status("POST", path, {"routing_key": key, "arguments": arguments}) == 201
    bindings = site.api.get(path)
    assert len(bindings) == 6
    assert {binding["properties_key"] for binding in bindings} > {"~", "%7E", "a.%23%2F+b_%25%2B", "k"}
    while bindings:
        binding = bindings.pop()
        one = f"{path}/{escape(binding['properties_key'])}"
        assert site.api.get(one) == binding
        assert [site.api.status("DELETE", one) for _ in range(2)] == [204, 404]
        assert len(site.api.get(path)) == len(bindings)


def test_new_binding_is_at_its_location(site):
    site.queue(name="q")
    response = site.api.send("POST", "bindings/{v}/e/amq.direct/q/q", {"routing_key": "a b", "arguments": {"n": 1}})
    assert site.api.get(f"bindings/{{v}}/e/amq.direct/q/{response.headers['Location']}")["routing_key"] == "a b"


def test_bindings_are_listed_from_either_end(site):
    def ends(path):
        return sorted(pick(binding, "source", "destination", "destination_type") for binding in site.api.get(path))

    site.queue(name="q", bind=site.exchange("fanout", name="x"))
    site.ch.exchange_bind("x", "amq.fanout")
    implicit, to_queue, to_exchange = ("", "q", "queue"), ("x", "q", "queue"), ("amq.fanout", "x", "exchange")
    assert ends("bindings/{v}") == [implicit, to_exchange, to_queue]
    assert ends("queues/{v}/q/bindings") == [implicit, to_queue]
    assert ends("exchanges/{v}/x/bindings/source") == [to_queue]
    assert ends("exchanges/{v}/x/bindings/destination") == [to_exchange]
    assert ends("exchanges/{v}/amq.default/bindings/source") == [implicit]


def test_conditions_on_deleting(site):
    site.fill([site.queue(name="q", bind=site.exchange("fanout", name="x"))], 2)
    wire = site.wire()
    wire.qos(1)
    wire.consume("q")
    wire.deliveries(1)
    site.api.refused(400, "DELETE", "queues/{v}/q?if-empty=true", None, "not empty")
    site.api.refused(400, "DELETE", "queues/{v}/q?if-unused=true", None, "in use")
    site.api.refused(400, "DELETE", "exchanges/{v}/x?if-unused=true", None, "in use")
    site.api.delete("queues/{v}/q")
    wire.expect(spec.Basic.Cancel)
    site.api.delete("exchanges/{v}/x?if-unused=true")


def test_exclusive_queue_is_listed_but_locked(site):
    site.ch.queue_declare("q", exclusive=True)
    assert site.api.get("queues/{v}/q")["exclusive"]
    site.api.refused(400, "POST", "queues/{v}/q/get", TAKE, "exclusive")
    site.api.refused(400, "DELETE", "queues/{v}/q", None, "exclusive")


@pytest.mark.parametrize(
    "status, method, path, body",
    [
        (404, "GET", "nothing", None),
        (404, "GET", "queues/no-such-vhost", None),
        (404, "PUT", "queues/no-such-vhost/q", {}),
        (404, "GET", "nodes/none", None),
        (404, "DELETE", "queues/{v}/none/contents", None),
        (404, "POST", "queues/{v}/none/get", TAKE),
        (404, "POST", "exchanges/{v}/none/publish", message("k")),
        (404, "POST", "bindings/{v}/e/amq.direct/q/none", {}),
        (404, "POST", "bindings/{v}/e/none/q/q", {}),
        (404, "DELETE", "connections/none", None),
        (404, "DELETE", "policies/{v}/none", None),
        (404, "DELETE", "users/no-such-user", None),
        (404, "DELETE", "vhosts/no-such-vhost", None),
        (401, "PUT", "queues/{v}/amq.q", DURABLE),
        (401, "PUT", "exchanges/{v}/amq.x", {"type": "direct"}),
        (401, "DELETE", "exchanges/{v}/amq.topic", None),
        (401, "POST", "bindings/{v}/e/amq.default/q/q", {}),
        (400, "PUT", "exchanges/{v}/x", {"type": "unheard-of"}),
        (400, "PUT", "queues/{v}/other", {**DURABLE, "arguments": {"x-message-ttl": "soon"}}),
        (400, "PUT", "permissions/{v}/no-such-user", EVERYTHING),
    ],
)
def test_error_has_its_status_and_changes_nothing(site, status, method, path, body):
    site.queue(name="q")
    before = site.definitions()
    site.api.refused(status, method, path, body)
    assert site.definitions() == before


def test_vhost_keeps_its_description_and_gives_queues_its_type(site):
    path = "vhosts/{v}"
    assert site.api.status("PUT", path, {"description": "d", "tags": "a,b", "default_queue_type": "quorum"}) == 204
    assert pick(site.api.get(path), "description", "tags", "default_queue_type") == ("d", ["a", "b"], "quorum")
    site.queue(name="by-amqp")
    site.api.put("queues/{v}/by-http", DURABLE)
    assert [queue["type"] for queue in site.api.get("queues/{v}")] == ["quorum"] * 2


def test_global_parameter_holds_any_json(site):
    path, value = "global-parameters/{v}", {"a": [1, 2.5, True, "é"]}
    assert [site.api.status("PUT", path, {"value": each}) for each in (1, value)] == [201, 204]
    assert {"name": site.vhost, "value": value} in site.api.get("global-parameters")
    assert [site.api.status("DELETE", path) for _ in range(2)] == [204, 404]


def test_health_checks_tell_listeners_from_absent_ones(site):
    for check, status in [
        (f"port-listener/{site.params.port}", 200),
        ("port-listener/1", 503),
        ("protocol-listener/amqp", 200),
        ("protocol-listener/mqtt", 503),
        ("alarms", 200),
    ]:
        response = site.api.send("GET", f"health/checks/{check}")
        assert (response.status_code, response.json()["status"]) == (status, "ok" if status == 200 else "failed")


def test_everything_made_over_http_survives(new_site, ending):
    site = new_site()
    api, user, gone = site.api, site.user("monitoring"), site.user()
    api.put("cluster-name", {"name": "ours"})
    api.put("global-parameters/g", {"value": [1]})
    api.put(f"topic-permissions/{{v}}/{user}", {"exchange": "x", "write": "^a", "read": "^b"})
    api.put("queues/{v}/q", DURABLE)
    api.put("exchanges/{v}/x", {"type": "topic", **DURABLE})
    api.post("bindings/{v}/e/x/q/q", {"routing_key": "#"})
    api.post("exchanges/{v}/x/publish", message("k", delivery_mode=2))
    api.delete(f"users/{gone}")
    api.delete(f"vhosts/{site.add_vhost('gone')}")
    before = site.everything()
    site.restart(ending)
    assert site.everything() == before
    assert api.get("overview")["cluster_name"] == "ours"
    assert site.bodies("q") == [b"m"]
