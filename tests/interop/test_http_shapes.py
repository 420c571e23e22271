"""Every field that RabbitMQ gives is there with the same JSON type, as typed clients fail otherwise.

The fields are in tests/data/management-fields.json. With AMQP_URL at RabbitMQ, RECORD_FIELDS=1 writes that file anew.
"""

import json
import os

from management import TAKE, escape
from server import REPOSITORY

RECORD = REPOSITORY / "tests/data/management-fields.json"

# Objects whose keys are data.
FREE_FORM = {"arguments", "client_properties", "cluster_state", "definition", "effective_policy_definition"}
FREE_FORM |= {"cluster_tags", "node_tags", "limits", "open_files", "properties", "socket_opts", "value"}
# Lists of what only an Erlang node has.
MAY_BE_EMPTY = {"applications"}
# RabbitMQ itself leaves this out at times, and gives null for these.
OCCASIONAL = {"idle_since"}
NULLABLE = {"head_message_timestamp", "single_active_consumer_tag"}

ROUTES = {
    "overview": ["overview"],
    "cluster name": ["cluster-name"],
    "whoami": ["whoami"],
    "node": ["nodes", "nodes/{node}"],
    "connection": ["vhosts/{v}/connections"],
    "connection alone": ["connections/{connection}"],
    "channel": ["connections/{connection}/channels"],
    "channel alone": ["channels/{channel}"],
    "consumer": ["consumers/{v}"],
    "exchange": ["exchanges/{v}?page=1&name=^x$&use_regex=true"],
    "exchange alone": ["exchanges/{v}/x"],
    "queue": ["queues/{v}?page=1&name=^q$&use_regex=true"],
    "queue alone": ["queues/{v}/q"],
    "quorum queue alone": ["queues/{v}/quorum"],
    "binding": ["bindings/{v}", "bindings/{v}/e/x/q/q/k", "queues/{v}/q/bindings", "exchanges/{v}/x/bindings/source"],
    "vhost": ["vhosts/{v}"],
    "user": ["users", "users/{user}"],
    "permission": ["permissions", "permissions/{v}/{user}", "users/{user}/permissions", "vhosts/{v}/permissions"],
    "topic permission": ["topic-permissions", "topic-permissions/{v}/{user}", "users/{user}/topic-permissions"],
    "policy": ["policies", "policies/{v}/p", "operator-policies/{v}", "operator-policies/{v}/p"],
    "vhost limit": ["vhost-limits", "vhost-limits/{v}"],
    "user limit": ["user-limits", "user-limits/{user}"],
    "parameter": ["parameters", "parameters/vhost-limits/{v}/limits"],
    "global parameter": ["global-parameters", "global-parameters/{v}"],
    "definitions": ["definitions"],
    "vhost definitions": ["definitions/{v}"],
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "object"}


def fields_of(item, prefix=""):
    """Gives {dotted name: type}. The first item of a list stands for all, as `name[]`."""
    fields = {}
    for name, value in item.items():
        if isinstance(value, dict) and value and name not in FREE_FORM:
            fields |= fields_of(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict) and name not in MAY_BE_EMPTY:
            fields |= fields_of(value[0], f"{prefix}{name}[].")
        else:
            fields[prefix + name] = "any" if name == "value" else TYPES.get(type(value), "any")
    return fields


def fits(found, wanted):
    return found == wanted or (found, wanted) == ("integer", "number") or (found and wanted == "any")


def busy_site(site):
    """Makes one of everything, with traffic; gives the names that the routes need."""
    api, user = site.api, site.user("management")
    site.made.append("global-parameters/{v}")
    api.put("global-parameters/{v}", {"value": 1})
    api.put(f"topic-permissions/{{v}}/{user}", {"exchange": "amq.topic", "write": ".*", "read": ".*"})
    api.put(f"user-limits/{user}/max-channels", {"value": 9})
    api.put("vhost-limits/{v}/max-queues", {"value": 9})
    site.policy({"max-length": 9, "alternate-exchange": "none"}, pattern="")
    site.policy({"max-length": 8}, pattern="", kind="operator-policies")
    site.queue(name="q", bind=site.exchange("direct", name="x", durable=True), key="k")
    site.queue({"x-queue-type": "quorum"}, name="quorum", bind="x", key="k")
    for _ in range(3):
        site.publish("x", "k", b"m", delivery_mode=2, timestamp=1)
    site.ch.basic_qos(prefetch_count=1)
    for queue in "q", "quorum":
        site.ch.basic_ack(site.get(queue, auto_ack=False)[0].delivery_tag)
        site.ch.basic_consume(queue, lambda *_: None)
    site.expect("vhosts/{v}", messages=4, messages_unacknowledged=2)
    site.settled(lambda: api.get("queues/{v}/quorum").get("message_stats", {}).get("ack"))
    (connection,) = site.settled(lambda: [c for c in api.get("vhosts/{v}/connections") if c.get("recv_oct")])
    return {
        "v": site.vhost,
        "user": user,
        "node": escape(connection["node"]),
        "connection": escape(connection["name"]),
        "channel": escape(f"{connection['name']} (1)"),
    }


def test_every_field_is_there_with_its_type(site):
    known = busy_site(site)

    def fields_at(route):
        answer = site.api.get(route.format(**known))
        answer = answer["items"] if "page=" in route else answer
        return fields_of(answer[0] if isinstance(answer, list) else answer)

    found = {kind: {route: fields_at(route) for route in routes} for kind, routes in ROUTES.items()}
    look = {**TAKE, "ackmode": "ack_requeue_true"}
    found["message"] = {"get": fields_of(site.api.post("queues/{v}/q/get", look)[0])}
    if os.environ.get("RECORD_FIELDS"):
        record({kind: next(iter(routes.values())) for kind, routes in found.items()})

    wrong = [
        f"{route}: {name} is {fields.get(name, 'missing')}, not {wanted}"
        for kind, types in json.loads(RECORD.read_text()).items()
        for route, fields in found[kind].items()
        for wanted, listed in types.items()
        for name in listed.split()
        if name not in OCCASIONAL and not fits(fields.get(name), "any" if name in NULLABLE else wanted)
    ]
    assert not wrong, "\n".join(wrong)


def record(kinds):
    def by_type(fields):
        return {t: " ".join(sorted(name for name in fields if fields[name] == t)) for t in sorted(set(fields.values()))}

    RECORD.write_text(json.dumps({kind: by_type(fields) for kind, fields in kinds.items()}, indent=2) + "\n")
