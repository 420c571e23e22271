"""An import names all that it leaves out, and honours the protection of a vhost."""

import json

import pytest

from accounts import permission, user
from manage import Commands, stand_in
from management import Api, names, pick

PROTECTION = "vhosts/{v}/deletion/protection"


def test_protected_vhost_cannot_be_deleted_until_the_protection_is_lifted(site):
    site.api.post(PROTECTION, {})
    site.api.put("vhosts/{v}", {"description": "edited", "protected_from_deletion": False})
    assert site.api.get("vhosts/{v}")["protected_from_deletion"] is True
    site.api.refused(412, "DELETE", "vhosts/{v}", None, "protected from deletion")
    assert site.api_for(site.user("policymaker")).status("DELETE", PROTECTION) == 401
    site.api.delete(PROTECTION)
    assert site.api.get("vhosts/{v}")["protected_from_deletion"] is False
    assert site.api.status("POST", "vhosts/absent/deletion/protection") == 404


def test_protection_is_imported_stored_and_exported(new_site):
    site = new_site()
    site.api.post("definitions", {"vhosts": [{"name": site.vhost, "metadata": {"protected_from_deletion": True}}]})
    site.api.post("definitions", {"vhosts": [{"name": site.vhost}]})
    site.restart("kill")
    (exported,) = (vhost for vhost in site.everything()["vhosts"] if vhost["name"] == site.vhost)
    assert exported["metadata"]["protected_from_deletion"] is True
    copy = site.add_vhost("copy")
    assert site.api.status("POST", f"definitions/{copy}", site.definitions()) == 204
    assert [site.api.status("DELETE", f"vhosts/{name}") for name in (site.vhost, copy)] == [412, 412]

    shardmq = Commands(site.http_url)
    shardmq.fails("vhosts", "delete", copy, "--yes", saying=["protected", "vhosts unprotect"])
    shardmq("vhosts", "unprotect", copy)
    shardmq("vhosts", "protect", "/")
    site.api.post("definitions", {"vhosts": [{"name": site.vhost, "metadata": {"protected_from_deletion": False}}]})
    site.restart("kill")
    assert [site.api.status("DELETE", f"vhosts/{name}") for name in (site.vhost, copy, "%2F")] == [204, 204, 412]


@pytest.mark.shardmq_only("RabbitMQ passes over these in silence")
def test_all_that_is_passed_over_is_named(site):
    site.queue(name="old")
    site.exchange("direct", name="old", durable=True)
    account, here = user(f"{site.vhost}-new"), {"vhost": site.vhost}
    definitions = {
        "queus": [{**here, "name": "q"}],
        "vhosts": [{"name": site.vhost, "traceing": True, "metadata": {"colour": "red"}}],
        "users": [{**account, "pasword": "a-secret", "limits": [1]}, {**account, "tags": ["monitoring"]}],
        "exchanges": [{**here, "name": "old", "type": "direct", "arguments": {"x-note": 1}}],
        "queues": [
            {**here, "name": "old", "arguments": {"x-consumer-timeout": 5}},
            {**here, "name": "new", "type": "quorum", "auto-delete": True},
            {**here, "name": "plain", "type": "classic", "exclusive": False},
        ],
    }
    body = json.dumps(definitions).replace("{", '{"bindings": [{}], "bindings": [], ', 1).encode()
    named = site.api.post("definitions", body, dry_run="true")["not_honoured"]
    words = "bindings", "queus", "traceing", "colour", "pasword", "limits", "sets again", "x-note", "x-consumer-timeout"
    words += "auto-delete", "x-queue-type"
    assert [word in entry for word, entry in zip(words, named, strict=True)] == [True] * len(words), named
    assert "a-secret" not in str(named)


@pytest.mark.shardmq_only("RabbitMQ passes over these in silence")
def test_import_into_one_vhost_takes_its_limits_and_names_the_rest(site):
    definitions = {
        "users": [user("somebody")],
        "metadata": {"default_queue_type": "quorum", "tags": []},
        "limits": {"max-queues": 1},
        "queues": [{"name": "a"}, {"name": "b"}],
    }
    first, second = site.api.post("definitions/{v}", definitions)["not_honoured"]
    assert "default_queue_type" in first and "users" in second
    assert site.api.get("vhost-limits/{v}")[0]["value"] == {"max-queues": 1}
    assert names(site.api.get("queues/{v}")) == ["a", "b"]


@pytest.mark.shardmq_only("the broker's log is read")
def test_what_only_rabbitmqctl_exports_is_read_or_logged(site):
    definitions = {
        "vhosts": [{"name": site.vhost, "limits": [["max-queues", 4]]}],
        "exchanges": [{"vhost": site.vhost, "name": "amq.rabbitmq.log", "type": "topic"}],
        "queues": [{"vhost": site.vhost, "name": "q", "type": "quorum", "arguments": {"x-queue-type": "quorum"}}],
    }
    assert site.api.status("POST", "definitions", definitions) == 204
    assert site.api.get("vhost-limits/{v}")[0]["value"] == {"max-queues": 4}
    site.server.wait_for_log(exchange=f"exchange 'amq.rabbitmq.log' in vhost '{site.vhost}'")


def test_command_names_a_repeated_key(shardmq):
    shardmq.fails("definitions", "import", "-", stdin='{"queues": [1], "queues": []}', status=3, saying=['"queues"'])


def test_import_into_rabbitmq_skips_users_whose_passwords_it_cannot_check(new_server):
    api = Api(new_server().start().http_url)
    topic = {"vhost": "/", "exchange": "amq.topic", "write": "", "read": ""}
    accounts = {
        "users": [user("migrated"), *({"name": name, "password": "set here"} for name in ("on-both", "only-here"))],
        "permissions": [permission(name, "/") for name in ("migrated", "on-both", "only-here")],
        "topic_permissions": [{**topic, "user": name} for name in ("on-both", "only-here")],
    }
    api.post("definitions", accounts)
    exported = api.get("definitions")
    assert names(exported["users"]) == ["guest", "migrated", "on-both", "only-here"]

    answers = {"/api/overview": {"product_name": "RabbitMQ"}, "/api/users": [{"name": "on-both"}]}
    bodies = []
    with stand_in(lambda _, path: (200, answers.get(path, b"")), bodies) as (url, _):
        report = Commands(url).json("definitions", "import", "-", stdin=json.dumps(exported), status=3)
    kept, absent = report["not_honoured"]
    assert "'on-both'" in kept and "'only-here'" in absent and "permissions" in absent
    users, permissions, topics = pick(json.loads(bodies[-1]), "users", "permissions", "topic_permissions")
    assert names(users) == ["guest", "migrated"]
    assert sorted(each["user"] for each in permissions + topics) == ["guest", "migrated", "on-both", "on-both"]

    other = new_server().start().http_url
    Commands(other)("definitions", "import", "-", "--yes", stdin=json.dumps(exported))
    assert names(Api(other).get("users")) == names(exported["users"])
