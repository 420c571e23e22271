"""Who may use each route: tags, vhosts and permissions."""

import pytest

from accounts import password_of
from management import EVERYTHING, TAKE, escape, message, names

ADMINISTRATOR = {"administrator"}
POLICYMAKER = {"policymaker", *ADMINISTRATOR}
MONITORING = {"monitoring", *ADMINISTRATOR}
MANAGEMENT = {"management", *POLICYMAKER, *MONITORING}
ANYONE = {"no login", "wrong login", "no tag", *MANAGEMENT}
POLICY = {"pattern": "^q$", "definition": {"max-length": 9}}
TOPICS = {"exchange": "amq.topic", "write": ".*", "read": ".*"}

READS = [
    (ANYONE, "health/checks/is-in-service health/checks/ready-to-serve-clients"),
    (ANYONE, "health/checks/below-node-connection-limit health/checks/reached-target-cluster-size version auth"),
    (MANAGEMENT, "overview cluster-name whoami extensions feature-flags vhosts aliveness-test/{v}"),
    (MANAGEMENT, "connections channels consumers consumers/{v} vhosts/{v}/connections vhosts/{v}/channels"),
    (MANAGEMENT, "exchanges exchanges/{v} exchanges/{v}/x"),
    (MANAGEMENT, "exchanges/{v}/x/bindings/source exchanges/{v}/x/bindings/destination"),
    (MANAGEMENT, "queues/detailed"),
    (MANAGEMENT, "queues queues/{v} queues/{v}/q queues/{v}/q/bindings bindings bindings/{v}"),
    (MANAGEMENT, "bindings/{v}/e/x/q/q bindings/{v}/e/x/q/q/k bindings/{v}/e/x/e/x bindings/{v}/e/x/e/x/k"),
    (MANAGEMENT, "policies policies/{v} operator-policies operator-policies/{v}"),
    (MANAGEMENT, "vhost-limits vhost-limits/{v} user-limits user-limits/{other}"),
    (MANAGEMENT, "health/checks/alarms health/checks/local-alarms health/checks/virtual-hosts"),
    (MANAGEMENT, "health/checks/port-listener/{port} health/checks/protocol-listener/amqp"),
    (MANAGEMENT, "health/checks/certificate-expiration/1/days health/checks/node-is-quorum-critical"),
    (MANAGEMENT, "healthchecks/node healthchecks/node/{node}"),
    (MANAGEMENT, "deprecated-features deprecated-features/used"),
    (MANAGEMENT, "health/checks/metadata-store/initialized health/checks/metadata-store/initialized/with-data"),
    (MANAGEMENT, "health/checks/quorum-queues-without-elected-leaders/all-vhosts"),
    (MONITORING, "nodes/{node}/memory nodes/{node}/memory/relative auth/attempts/{node}"),
    (ADMINISTRATOR, "auth/hash_password/secret"),
    (MONITORING, "nodes nodes/{node} channels/{channel}"),
    (MONITORING, "connections/{connection} connections/{connection}/channels connections/username/{other}"),
    (POLICYMAKER, "policies/{v}/p global-parameters global-parameters/{v}"),
    (POLICYMAKER, "parameters parameters/vhost-limits parameters/vhost-limits/{v} parameters/vhost-limits/{v}/limits"),
    (ADMINISTRATOR, "vhosts/{v} vhosts/{v}/permissions vhosts/{v}/topic-permissions operator-policies/{v}/p"),
    (ADMINISTRATOR, "users users/without-permissions users/{other}"),
    (ADMINISTRATOR, "users/{other}/permissions users/{other}/topic-permissions"),
    (ADMINISTRATOR, "permissions permissions/{v}/{other} topic-permissions topic-permissions/{v}/{other}"),
    (ADMINISTRATOR, "definitions definitions/{v} all-configuration"),
]
# In an order in which each still finds what it acts on.
ROUTES = [(callers, "GET", path, None) for callers, paths in READS for path in paths.split()] + [
    (MANAGEMENT, "PUT", "queues/{v}/new", {"durable": True}),
    (MANAGEMENT, "PUT", "exchanges/{v}/new", {"type": "direct", "durable": True}),
    (MANAGEMENT, "POST", "bindings/{v}/e/x/q/q", {"routing_key": "new"}),
    (MANAGEMENT, "POST", "bindings/{v}/e/x/e/x", {"routing_key": "new"}),
    (MANAGEMENT, "POST", "exchanges/{v}/x/publish", message("k")),
    (MANAGEMENT, "POST", "queues/{v}/q/get", TAKE),
    (POLICYMAKER, "PUT", "policies/{v}/new", POLICY),
    (POLICYMAKER, "PUT", "global-parameters/{v}", {"value": 2}),
    (ADMINISTRATOR, "PUT", "cluster-name", {"name": "renamed"}),
    (ADMINISTRATOR, "PUT", "feature-flags/quorum_queue/enable", {}),
    (ADMINISTRATOR, "POST", "vhosts/{v}/start/{node}", None),
    (ADMINISTRATOR, "PUT", "vhosts/{v}", {"description": "new"}),
    (ADMINISTRATOR, "PUT", "users/{other}", {"password": "new", "tags": ""}),
    (ADMINISTRATOR, "PUT", "permissions/{v}/{other}", EVERYTHING),
    (ADMINISTRATOR, "PUT", "topic-permissions/{v}/{other}", TOPICS),
    (ADMINISTRATOR, "PUT", "operator-policies/{v}/new", POLICY),
    (ADMINISTRATOR, "PUT", "vhost-limits/{v}/max-connections", {"value": 9}),
    (ADMINISTRATOR, "PUT", "user-limits/{other}/max-connections", {"value": 9}),
    (ADMINISTRATOR, "POST", "definitions", {"queues": []}),
    (ADMINISTRATOR, "POST", "all-configuration", {"queues": []}),
    (ADMINISTRATOR, "POST", "definitions/{v}", {"queues": []}),
    (ADMINISTRATOR, "POST", "users/bulk-delete", {"users": ["no-such-user"]}),
    (MANAGEMENT, "DELETE", "bindings/{v}/e/x/q/q/k", None),
    (MANAGEMENT, "DELETE", "bindings/{v}/e/x/e/x/k", None),
    (MANAGEMENT, "DELETE", "queues/{v}/q/contents", None),
    (MANAGEMENT, "DELETE", "queues/{v}/q", None),
    (MANAGEMENT, "DELETE", "exchanges/{v}/x", None),
    (POLICYMAKER, "DELETE", "policies/{v}/p", None),
    (POLICYMAKER, "DELETE", "global-parameters/{v}", None),
    (ADMINISTRATOR, "DELETE", "connections/{connection}", None),
    (ADMINISTRATOR, "DELETE", "connections/username/{other}", None),
    (ADMINISTRATOR, "DELETE", "operator-policies/{v}/p", None),
    (ADMINISTRATOR, "DELETE", "vhost-limits/{v}/max-queues", None),
    (ADMINISTRATOR, "DELETE", "user-limits/{other}/max-channels", None),
    (ADMINISTRATOR, "DELETE", "topic-permissions/{v}/{other}/amq.topic", None),
    (ADMINISTRATOR, "DELETE", "permissions/{v}/{other}", None),
    (ADMINISTRATOR, "DELETE", "users/{other}", None),
    (ADMINISTRATOR, "DELETE", "vhosts/{v}", None),
]
OWN_ROUTES = [
    (MONITORING, "GET", "shards", None),
    (ADMINISTRATOR, "DELETE", "auth/attempts/{node}", None),
    (MONITORING, "GET", "shards/history", None),
    (MANAGEMENT, "GET", "overview/history", None),
    (MANAGEMENT, "GET", "queues/{v}/q/history", None),
    (MANAGEMENT, "GET", "availability", None),
    (MANAGEMENT, "GET", "queues/{v}/q/messages", None),
    (MANAGEMENT, "GET", "queues/{v}/q/publishers", None),
    (MANAGEMENT, "GET", "exchanges/{v}/x/unroutable", None),
    (MANAGEMENT, "GET", "vhosts/{v}/tracing", None),
    (ADMINISTRATOR, "PUT", "vhosts/{v}/tracing", None),
    (ADMINISTRATOR, "DELETE", "vhosts/{v}/tracing", None),
    (MANAGEMENT, "POST", "queues/{v}/q/move", {"to": "other", "count": 1}),
    (MANAGEMENT, "POST", "queues/{v}/q/redrive", {}),
    (MANAGEMENT, "POST", "queues/{v}/other/convert", {"to": "quorum"}),
    (MANAGEMENT, "POST", "exchanges/{v}/x/explain", {"routing_key": "k"}),
    (MANAGEMENT, "POST", "login", None),
    # RabbitMQ lets a policymaker lift the limits and operator policies that are meant to bind it.
    (ADMINISTRATOR, "PUT", "parameters/vhost-limits/{v}/limits", {"value": {"max-queues": 8}}),
    (ADMINISTRATOR, "PUT", "parameters/operator_policy/{v}/extra", {"value": POLICY}),
    (ADMINISTRATOR, "DELETE", "parameters/operator_policy/{v}/extra", None),
]


@pytest.fixture
def routes(site):
    """Makes what the routes act on, the connection being another user's; gives them with the names filled in."""
    api, other = site.api, site.user()
    site.fill([site.queue(name="q", bind=site.exchange("topic", name="x", durable=True), key="k")], 3)
    site.queue(name="other")
    site.ch.exchange_bind("x", "x", "k")
    site.policy(POLICY["definition"])
    site.policy(POLICY["definition"], kind="operator-policies")
    site.made.append("global-parameters/{v}")
    api.put("global-parameters/{v}", {"value": 1})
    api.put("vhost-limits/{v}/max-queues", {"value": 9})
    api.put(f"user-limits/{other}/max-channels", {"value": 9})
    api.put(f"topic-permissions/{{v}}/{other}", TOPICS)
    connection = site.connection_name(site.wire_as(other))
    channel = escape(f"{connection} (1)")
    node = site.expect(f"channels/{channel}", number=1)["node"]
    known = dict(v="{v}", other=other, connection=escape(connection), channel=channel, node=node, port=site.params.port)
    table = (OWN_ROUTES if site.server else []) + ROUTES
    return [(callers, method, path.format(**known), body) for callers, method, path, body in table]


@pytest.mark.time_limit(120)  # each wrong login costs a password hash
@pytest.mark.parametrize("caller", sorted(ANYONE))
def test_every_route_against(site, routes, caller):
    name = site.user(*{"no tag": [], "wrong login": ["administrator"]}.get(caller, [caller]))
    api = site.api_for({"no login": None, "wrong login": (name, password_of(name) + "!")}.get(caller, name))
    before = site.everything()
    wrong = []
    for callers, method, path, body in routes:
        status = api.status(method, path, body)
        if status not in ((200, 201, 204) if caller in callers else (401,)):
            wrong.append(f"{method} {path}: {status}")
    assert not wrong, "\n".join(wrong)
    if caller not in MANAGEMENT:
        assert (site.everything(), site.ready("q")) == (before, 3)


def test_no_method_gets_in_without_a_login(site, routes):
    api = site.api_for(None)
    paths = {path for callers, _, path, _ in routes if callers != ANYONE}
    methods = "HEAD", "GET", "PUT", "POST", "DELETE", "PATCH"
    assert [(m, path) for path in paths for m in methods if api.status(m, path) not in (401, 405)] == []


@pytest.mark.parametrize("tag", ["management", "policymaker", "monitoring"])
def test_outsider_can_neither_see_nor_touch_a_vhost(site, routes, tag):
    api, before = site.api_for(site.user(tag, permissions=None)), site.definitions()
    watched = ("consumers", "vhost-limits", "connections", "channels", "vhosts") if tag == "monitoring" else ()
    wrong = []
    for _, method, path, body in routes:
        if not path.startswith(("global-parameters", "user-limits", "whoami", *watched)):
            response = api.send(method, path, body)
            if response.ok and (site.vhost in response.text or ("{v}" in path and response.text != "[]")):
                wrong.append(f"{method} {path}: {response.status_code} {response.text[:80]}")
    assert not wrong, "\n".join(wrong)
    assert (site.definitions(), site.ready("q")) == (before, 3)


def test_overview_of_an_outsider_counts_none_of_the_vhost(site, routes):
    site.expect("vhosts/{v}", messages=3)
    overview = site.api_for(site.user("management", permissions=None)).get("overview")
    assert not any(overview["object_totals"].values())
    assert not overview["queue_totals"].get("messages") and not overview["message_stats"].get("publish")


def test_administrator_sees_every_vhost_but_needs_permissions_for_its_messages(site, routes):
    api = site.api_for(site.user("administrator", permissions=None))
    assert names(api.get("queues/{v}")) == ["other", "q"]
    api.put("policies/{v}/p", POLICY)
    for _, method, path, body in routes:
        if path.startswith(("queues", "exchanges", "bindings")) and (method != "GET" or path.endswith("/messages")):
            api.refused(401, method, path, body)


def test_user_sees_and_closes_only_its_own_connections(site):
    name = site.user("management")
    api, wire = site.api_for(name), site.wire_as(name)
    connection = site.connection_name(wire)
    assert names(api.get("connections")) == names(api.get("vhosts/{v}/connections")) == [connection]
    site.settled(lambda: names(api.get("channels")) == [f"{connection} (1)"])
    api.delete(f"connections/{escape(connection)}")
    wire.expect_connection_error(320)


def needs(method, path, body=None, only=None, **patterns):
    marks = [pytest.mark.shardmq_only("RabbitMQ has no such route")] if only else []
    return pytest.param(method, path, body, patterns, marks=marks, id=f"{method} {path}")


@pytest.mark.parametrize(
    "method, path, body, patterns",
    [
        needs("PUT", "queues/{v}/new", {"durable": True}, configure="^new$"),
        needs("PUT", "exchanges/{v}/new", {"type": "direct"}, configure="^new$"),
        needs(
            "PUT", "queues/{v}/d", {"arguments": {"x-dead-letter-exchange": "x"}}, configure="d", read="d", write="x"
        ),
        needs("DELETE", "queues/{v}/q", configure="^q$"),
        needs("DELETE", "exchanges/{v}/x", configure="^x$"),
        needs("POST", "bindings/{v}/e/x/q/q", {}, read="^x$", write="^q$"),
        needs("DELETE", "bindings/{v}/e/x/q/q/k", read="^x$", write="^q$"),
        needs("POST", "exchanges/{v}/x/publish", message("k"), write="^x$"),
        needs("POST", "queues/{v}/q/get", TAKE, read="^q$"),
        needs("POST", "queues/{v}/q/get", {**TAKE, "ackmode": "ack_requeue_true"}, read="^q$"),
        needs("DELETE", "queues/{v}/q/contents", read="^q$"),
        needs("DELETE", "queues/{v}/q/parked", only=True, read="^q$"),
        needs("GET", "queues/{v}/q/messages", only=True, read="^q$"),
        needs("POST", "queues/{v}/q/move", {"to": "other"}, only=True, read="^q$", write=r"^amq\.default$"),
        needs("POST", "queues/{v}/q/redrive", {}, only=True, read="^q$", write=r"^amq\.default$"),
        needs("POST", "exchanges/{v}/x/explain", {"routing_key": "k"}, only=True, read="^x$"),
    ],
)
def test_operation_needs_each_of_its_permissions_and_no_other(site, method, path, body, patterns):
    site.fill([site.queue(name="q", bind=site.exchange("topic", name="x", durable=True), key="k")], 1)
    site.queue(name="other")
    before = site.definitions()
    for lacking in patterns:
        api = site.api_for(site.user("administrator", permissions={lacking: "^none$"}))
        # RabbitMQ passes a refused publish on as a channel error.
        assert api.status(method, path, body) in ((400, 401) if path.endswith("publish") else (401,))
    assert (site.definitions(), site.ready("q")) == (before, 1)
    just_enough = {**dict.fromkeys(EVERYTHING, ""), **patterns}
    site.api_for(site.user("management", permissions=just_enough)).call(method, path, body)


def test_topic_permissions_hold_over_http(site):
    name = site.user("management")
    site.api.put(f"topic-permissions/{{v}}/{name}", {"exchange": "amq.topic", "write": "^w", "read": "^r"})
    api, bind, publish = site.api_for(name), "bindings/{v}/e/amq.topic/q/q", "exchanges/{v}/amq.topic/publish"
    site.queue(name="q", bind="amq.topic", key="#")
    assert [api.status("POST", bind, {"routing_key": key}) for key in "wr"] == [401, 201]
    assert [api.send("POST", publish, message(key, key)).ok for key in "wr"] == [True, False]
    assert site.bodies("q") == [b"w"]
