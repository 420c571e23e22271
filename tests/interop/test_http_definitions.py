"""Exporting and importing definitions."""

import codecs
import json

import pytest

from accounts import SAMPLE, SAMPLE_PASSWORDS, Logins, definitions_flags, permission, user
from management import Api, in_order, names, pick
from test_definitions import check_sample_permissions, check_sample_topology

KINDS = "users vhosts permissions topic_permissions parameters policies queues exchanges bindings".split()
strict = pytest.mark.shardmq_only("RabbitMQ imports up to the first fault, and passes over conflicts")


def queue(name, **arguments):
    arguments = {key.replace("_", "-"): value for key, value in arguments.items()}
    return {"name": name, "durable": True, "auto_delete": False, "arguments": arguments}


def exchange(name, kind):
    return {**queue(name), "type": kind, "internal": False}


def binding(source, destination):
    return dict(source=source, destination=destination, destination_type="queue", routing_key="", arguments={})


def within(site, **kinds):
    return {kind: [{**entry, "vhost": site.vhost} for entry in entries] for kind, entries in kinds.items()}


def test_sample_imports_as_it_is_and_is_exported_the_same(site):
    sample = in_order(json.loads(SAMPLE.read_bytes()))
    site.made += ["vhosts/shop", "vhosts/analytics%2Feu", "global-parameters/environment"]
    site.made += [f"users/{name}" for name in names(sample["users"]) if name != "guest"]
    assert [site.api.status("POST", "definitions", SAMPLE.read_bytes()) for _ in range(2)] == [204, 204]

    exported = site.everything()
    for kind in KINDS:
        assert [
            entry for entry in sample[kind] if not any(entry.items() <= each.items() for each in exported[kind])
        ] == []
    assert site.api.get("cluster-name") == {"name": "example-shop"}
    assert site.api.get("global-parameters/environment")["value"] == {"region": "eu", "tier": "sample"}
    site.expect("queues/shop/documents.pdf", policy="pdf-limits")
    site.expect("queues/analytics%2Feu/clicks.raw", policy="click-retention", operator_policy="hard-cap")

    statuses = {name: Api(site.http_url, (name, pw)).status("GET", "whoami") for name, pw in SAMPLE_PASSWORDS.items()}
    assert {name for name in statuses if statuses[name] != 200} == {"shop-app", "legacy-billing"}  # who have no tag
    with Logins(f"amqp://{site.params.host}:{site.params.port}") as logins:
        check_sample_topology(logins)
        check_sample_permissions(logins)


def test_export_makes_an_equal_broker_by_import_or_by_flag(new_site, new_server, tmp_path):
    first, second = new_site(), new_site()
    first.api.post("definitions", SAMPLE.read_bytes())
    first.api.put("users/hashed-here", {"password": "secret", "tags": "monitoring"})
    exported = first.everything()
    second.api.delete("vhosts/{v}")
    assert second.api.status("POST", "definitions", exported) == 204
    third = new_server(flags=definitions_flags(tmp_path, exported)).start()
    for url in second.http_url, third.http_url:
        assert pick(in_order(Api(url).get("definitions")), *KINDS) == pick(exported, *KINDS)
        assert Api(url, ("hashed-here", "secret")).get("nodes")


def test_export_of_a_vhost_goes_into_another(site):
    site.queue({"x-max-length": 5}, name="q", bind=site.exchange("headers", name="x", durable=True))
    site.ch.exchange_bind("x", "amq.match", arguments={"x-match": "any", "n": 1, "list": ["a", True]})
    site.policy({"message-ttl": 1000})
    site.api.put("vhost-limits/{v}/max-queues", {"value": 9})
    other = site.add_vhost(f"{site.vhost}-other")
    assert site.api.status("POST", f"definitions/{other}", site.definitions()) == 204
    assert pick(in_order(site.api.get(f"definitions/{other}")), *KINDS) == pick(site.definitions(), *KINDS)


def test_export_leaves_out_what_is_built_in_or_exclusive(site):
    site.ch.queue_declare("mine", exclusive=True)
    site.ch.queue_bind("mine", "amq.fanout")
    assert pick(site.definitions(), "queues", "exchanges", "bindings") == ([], [], [])


def test_import_keeps_messages_and_what_it_does_not_name(site):
    site.fill([site.queue(name="q"), site.queue(name="unnamed")], 1)
    site.api.post("definitions", within(site, queues=[queue("q")], bindings=[binding("amq.fanout", "q")]))
    site.publish("amq.fanout", "", b"bound")
    assert (site.bodies("q"), site.bodies("unnamed")) == ([b"0", b"bound"], [b"0"])


@pytest.mark.shardmq_only("RabbitMQ refuses a byte-order mark")
@pytest.mark.parametrize("mark, encoding", [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_file_saved_on_windows(site, mark, encoding):
    text = json.dumps(within(site, queues=[queue("täglich")]), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert site.api.status("POST", "definitions", mark + text.encode(encoding)) == 204
    assert names(site.api.get("queues/{v}")) == ["täglich"]


@strict
def test_every_conflict_is_named_and_nothing_changes(site):
    site.queue({"x-max-length": 1}, name="old-queue")
    site.exchange("topic", name="old-exchange", durable=True)
    queues = [queue("new"), queue("old-queue", x_max_length=2)]
    definitions = within(site, queues=queues, exchanges=[exchange("old-exchange", "direct")])
    before = site.everything()
    error = site.api.refused(409, "POST", "definitions", {**definitions, "users": [user(site.vhost)]})
    assert sorted("old-queue" in problem for problem in error["problems"]) == [False, True]
    assert "old-exchange" in str(error["problems"])
    assert site.everything() == before


@strict
@pytest.mark.parametrize(
    "kind, entry",
    [
        ("queues", queue("culprit", x_message_ttl="soon")),
        ("queues", queue("culprit" * 40)),
        ("queues", {**queue("q"), "vhost": "culprit"}),
        ("bindings", binding("culprit", "good")),
        ("bindings", binding("amq.direct", "culprit")),
        ("permissions", permission("culprit", "/")),
        ("users", {"name": "culprit", "password_hash": "not base64!", "tags": []}),
        ("policies", {"name": "culprit", "pattern": "(", "definition": {"max-length": 1}}),
        ("policies", {"name": "culprit", "pattern": "", "definition": {"max-length": -1}}),
    ],
)
def test_bad_entry_is_named_and_nothing_changes(site, kind, entry):
    definitions = {**within(site, queues=[queue("good")]), "vhosts": [{"name": f"{site.vhost}-new"}]}
    definitions.setdefault(kind, []).append({"vhost": site.vhost, **entry})
    before = site.everything()
    assert "culprit" in str(site.api.refused(400, "POST", "definitions", definitions)["problems"])
    assert site.everything() == before


@strict
def test_entries_that_contradict_each_other_change_nothing(site):
    definitions = within(site, queues=[queue("twice", x_max_length=1), queue("twice", x_max_length=2)])
    response = site.api.send("POST", "definitions", definitions)
    assert response.status_code in (400, 409) and "twice" in response.text
    assert site.api.get("queues/{v}") == []


@strict
def test_import_over_the_queue_limit_changes_nothing(site):
    site.api.put("vhost-limits/{v}/max-queues", {"value": 1})
    response = site.api.send("POST", "definitions", within(site, queues=[queue("a"), queue("b")]))
    assert response.status_code in (400, 409) and "limit" in response.text
    assert site.api.get("queues/{v}") == []


@strict
@pytest.mark.parametrize("dry_run", ["true", "false"])
def test_what_cannot_be_honoured_is_named_and_the_rest_imported(site, dry_run):
    definitions = within(
        site,
        queues=[queue("plain"), queue("a-stream", x_queue_type="stream")],
        exchanges=[exchange("a-delayer", "x-delayed-message")],
        bindings=[binding("a-delayer", "plain"), binding("amq.direct", "a-stream"), binding("amq.fanout", "plain")],
        parameters=[
            {"component": "shovel", "name": "a-shovel", "value": {"src-queue": "plain"}},
            {"component": "federation-upstream", "name": "an-upstream", "value": {}},
        ],
        policies=[{"name": "a-federation", "pattern": "^none$", "definition": {"federation-upstream-set": "all"}}],
    )
    report = str(site.api.post("definitions", definitions, dry_run=dry_run)["not_honoured"])
    assert [n for n in ("a-stream", "a-delayer", "a-shovel", "an-upstream", "a-federation") if n not in report] == []
    after = site.definitions()
    imported = names(after["queues"] + after["exchanges"]) + [each["source"] for each in after["bindings"]]
    assert imported == ([] if dry_run == "true" else ["plain", "amq.fanout"])


@strict
def test_exchanges_that_rabbitmqctl_exports_of_its_own_are_passed_over(site):
    own = within(site, exchanges=[exchange("amq.rabbitmq.log", "topic")], queues=[queue("logs")])
    assert site.api.status("POST", "definitions", own) == 204
    assert names(site.api.get("queues/{v}")) == ["logs"]
    bound = within(site, bindings=[binding("amq.rabbitmq.log", "logs")])
    (left_out,) = site.api.post("definitions", own | bound)["not_honoured"]
    assert "binding from 'amq.rabbitmq.log' to 'logs'" in left_out
