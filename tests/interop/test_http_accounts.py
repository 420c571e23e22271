"""Changes to users, permissions and vhosts, and how they reach open connections."""

import pytest
from pika import spec

from accounts import password_of, user
from management import EVERYTHING, SHARDS, names, pick
from storage import TIDYING_S, bulky

at_once = pytest.mark.shardmq_only("RabbitMQ's channels remember a permission for a minute")


def several(site, name):
    """Connections that are likely to be on every shard."""
    return [site.wire_as(name) for _ in range(3 * SHARDS)]


def test_new_password_replaces_the_old_one_and_leaves_connections_open(site):
    name = site.user("management")
    old, wire = site.api_for(name), site.wire_as(name)
    old.get("whoami")
    assert site.api.status("PUT", f"users/{name}", {"password": "pässword: new", "tags": "management"}) == 204
    assert old.status("GET", "whoami") == 401
    assert site.api_for((name, "pässword: new")).get("whoami")["name"] == name
    site.wire_as(name, "pässword: new")
    wire.barrier()


def test_change_of_tags_counts_at_once_and_keeps_the_rest(site):
    name = site.user("administrator")
    api = site.api_for(name)
    site.api.put(f"user-limits/{name}/max-channels", {"value": 5})
    api.get("users")
    site.api.put(f"users/{name}", user(name, "management"))
    assert (api.status("GET", "users"), api.status("GET", "queues/{v}")) == (401, 200)
    assert site.api.get(f"users/{name}")["limits"] == {"max-channels": 5}


def test_exported_hash_makes_a_user_with_the_same_password(site):
    first, second = site.user(), site.user()
    site.api.put(f"users/{first}", {"password": "secret", "tags": "management"})
    exported = site.api.get(f"users/{first}")
    assert "secret" not in str(exported)
    site.api.put(f"users/{second}", {key: exported[key] for key in ("password_hash", "hashing_algorithm", "tags")})
    assert site.api_for((second, "secret")).get("whoami")["name"] == second


def test_user_with_an_empty_hash_cannot_log_in(site):
    name = site.user("administrator")
    site.api.put(f"users/{name}", {"password_hash": "", "tags": "administrator"})
    assert [site.api_for((name, password)).status("GET", "whoami") for password in ("", password_of(name))] == [401] * 2


def test_granted_permission_reaches_open_connections(site):
    name = site.user(permissions={"configure": ""})
    wires = several(site, name)
    site.api.put(f"permissions/{{v}}/{name}", EVERYTHING)
    for wire in wires:
        wire.call(spec.Queue.Declare(queue="q", durable=True), spec.Queue.DeclareOk)


@at_once
@pytest.mark.parametrize(
    "method, path, body",
    [
        ("PUT", "permissions", {**EVERYTHING, "write": "^other$"}),
        ("PUT", "topic-permissions", {"exchange": "amq.topic", "write": "^other$", "read": ".*"}),
        ("DELETE", "permissions", None),
    ],
)
def test_withdrawn_permission_stops_the_next_publish(site, method, path, body):
    name = site.user()
    site.queue(name="q", bind="amq.topic", key="k")
    wires = several(site, name)
    for wire in wires:
        wire.publish("amq.topic", "k", b"before")
        wire.barrier()
    site.api.call(method, f"{path}/{{v}}/{name}", body)
    for wire in wires:
        wire.publish("amq.topic", "k", b"after")
        assert wire.expect((spec.Channel.Close, spec.Connection.Close)).method.reply_code in (320, 403)
    assert site.bodies("q") == [b"before"] * len(wires)


def test_deleted_user_loses_its_connections_and_its_permissions(site):
    name, bystander = site.user("management"), site.wire()
    api, wires = site.api_for(name), several(site, name)
    site.fill([site.queue(name="q")], 1)
    wires[0].get("q")
    api.get("whoami")
    site.api.delete(f"users/{name}")
    for wire in wires:
        wire.expect_connection_error(320, "deleted")
    assert api.status("GET", "whoami") == 401
    assert site.get("q")[0].redelivered
    bystander.barrier()
    site.api.put(f"users/{name}", {"password": "new", "tags": ""})
    assert site.api.get(f"users/{name}/permissions") == []
    assert name in names(site.api.get("users/without-permissions"))


def test_all_connections_of_a_user_can_be_closed(site):
    name, bystander = site.user(), site.wire()
    wires = several(site, name)
    site.settled(lambda: len(site.api.get(f"connections/username/{name}")) == len(wires))
    site.api.delete(f"connections/username/{name}", headers={"X-Reason": "rotating"})
    for wire in wires:
        wire.expect_connection_error(320, "rotating")
    bystander.barrier()


@pytest.mark.shardmq_only("RabbitMQ cuts the text in the middle of a character")
def test_long_reason_is_cut_to_fit_the_close(site):
    name = site.user()
    wire = site.wire_as(name)
    site.api.delete(f"connections/username/{name}", headers={"X-Reason": ("é" * 300).encode()})
    wire.expect_connection_error(320, "éé")


def test_deleted_vhost_closes_its_connections_and_comes_back_empty(site):
    name = site.user()
    site.fill(site.queues(bind=site.exchange("fanout", name="x", durable=True)), 1)
    site.policy({"max-length": 1})
    site.api.put("vhost-limits/{v}/max-queues", {"value": 99})
    wires = several(site, name)
    bystander = site.wire_as(*site.login, vhost=site.add_vhost(f"{site.vhost}-other"))
    site.api.delete("vhosts/{v}")
    for wire in wires:
        wire.expect_connection_error(320)
    bystander.barrier()

    assert site.api.status("PUT", "vhosts/{v}", {}) == 201
    assert not any(pick(site.definitions(), "queues", "exchanges", "bindings", "policies", "parameters"))
    assert [entry["user"] for entry in site.api.get("vhosts/{v}/permissions")] == [site.login[0]]
    assert "amq.topic" in names(site.api.get("exchanges/{v}"))


def test_messages_of_a_deleted_vhost_leave_the_disk_and_do_not_return(new_site):
    site = new_site("--memory-limit", "16MiB")
    site.store([site.queue(name="q")], bulky(600))
    full = site.folder.message_bytes()
    site.disconnect()
    site.api.delete("vhosts/{v}")
    site.until(lambda: site.folder.message_bytes() < full / 2, TIDYING_S)
    site.add_vhost(site.vhost)
    site.api.put("queues/{v}/q", {"durable": True})
    site.restart("kill")
    assert site.ready("q") == 0
