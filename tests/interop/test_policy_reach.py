"""Which queues a policy reaches: by their type, with keys that shardmq lacks, and after an upgrade."""

import json
import shutil

import pytest

from accounts import definitions_flags
from features import QUORUM, reject
from management import Api, pick
from test_formats import FORMATS, unpack
from test_policies import OPERATOR, capacity

OLD_FILE = FORMATS / "4-policies/definitions.json"
AS_STORED = {"classic": "poison", "quorum": "lazy", "mirrored": "mirrored", "plain": "plain"}


def policies_by_queue(api):
    return {queue["name"]: queue["policy"] or queue["operator_policy"] for queue in api.get("queues")}


def legacy(api):
    return sorted(each["name"] for kind in ("policies", OPERATOR) for each in api.get(kind) if each.get("legacy_reach"))


def test_policy_with_a_key_for_quorum_queues_leaves_classic_queues_alone(site):
    site.policy({"delivery-limit": 3, "max-length": 1}, pattern="")
    assert [capacity(site, site.queue(kind)) for kind in ({}, QUORUM)] == [9, 1]


def test_delivery_limit_of_a_policy_drops_nothing_from_a_classic_queue(site):
    site.policy({"delivery-limit": 1})
    site.publish("", site.queue(name="q"), b"stubborn")
    for _ in range(4):
        reject(site, "q", requeue=True)
    assert site.get("q")[2] == b"stubborn"


@pytest.mark.parametrize(
    "kind, queue_type, key",
    [
        ("policies", QUORUM, {"queue-mode": "lazy"}),
        ("policies", {}, {"dead-letter-strategy": "at-most-once"}),
        ("policies", {}, {"max-age": "1D"}),
        (OPERATOR, {}, {"max-in-memory-length": 5}),
        (OPERATOR, QUORUM, {"queue-master-locator": "client-local"}),
    ],
    ids=str,
)
def test_skipped_policy_gives_the_next_one_its_turn(site, kind, queue_type, key):
    site.queue(queue_type, name="q")
    site.policy({"max-length": 4}, "low", kind=kind, apply_to="queues")
    site.policy({"max-length": 1, **key}, "high", kind=kind, apply_to="queues", priority=1)
    assert capacity(site) == 4


@pytest.mark.shardmq_only("RabbitMQ skips the policy even then")
@pytest.mark.parametrize(
    "apply_to, queue_type, key",
    [("classic_queues", {}, {"delivery-limit": 3}), ("quorum_queues", QUORUM, {"queue-mode": "lazy"})],
)
def test_naming_the_type_opts_in(site, apply_to, queue_type, key):
    site.queue(queue_type, name="q")
    site.policy({"max-length": 2, **key}, apply_to=apply_to)
    assert capacity(site) == 2
    assert "warnings" not in site.api.get("policies/{v}/p")


def test_imported_policy_with_only_unsupported_keys_shields_its_queues(new_site):
    site, definition = new_site(), {"federation-upstream-set": "all", "ha-mode": "all", "max-priority": 5}
    policies = [
        {"name": "federated", "pattern": "^q$", "priority": 1, "definition": definition},
        {"name": "cap", "pattern": "", "definition": {"max-length": 1}},
    ]
    named = site.api.post("definitions/{v}", {"policies": policies})["not_honoured"]
    assert [(key in entry, "federated" in entry) for key, entry in zip(definition, named, strict=True)] == [(1, 1)] * 3
    site.queue(name="q")
    site.restart("kill")
    stored = site.api.get("policies/{v}/federated")
    assert stored["definition"] == definition and "'ha-mode' has no effect" in stored["warnings"]
    assert site.api.status("PUT", "policies/{v}/federated", {**stored, "priority": 2}) == 204
    for priority in 1, 5:
        site.publish("", "q", str(priority).encode(), priority=priority)
    assert site.bodies("q") == [b"1", b"5"]


def test_stored_policy_keeps_its_reach_until_it_is_saved_again(new_server, tmp_path):
    server = new_server(shards=3, flags=["--definitions", OLD_FILE])
    unpack("4-policies", server.data_dir)
    for _ in range(2):
        api = Api(server.start().http_url)
        assert (policies_by_queue(api), legacy(api)) == (AS_STORED, ["lazy", "poison"])
        assert "quorum queues only until it is saved again" in server.wait_for_log(policy='"lazy"')["warning"]
        exported = api.get("definitions")
        server.kill()

    backup, restored = new_server(), new_server(flags=definitions_flags(tmp_path, exported))
    shutil.copytree(server.data_dir, backup.data_dir, dirs_exist_ok=True)
    for copy in backup, restored:
        api = Api(copy.start().http_url)
        assert policies_by_queue(api) == AS_STORED
        api.post("definitions", exported)
        assert policies_by_queue(api) == AS_STORED

    api = Api(server.start().http_url)
    api.put("policies/%2F/lazy", api.get("policies/%2F/lazy"))
    assert "skips quorum queues" in api.get("policies/%2F/lazy")["warnings"][0]
    api = Api(server.restart().http_url)
    assert (policies_by_queue(api), legacy(api)) == ({**AS_STORED, "quorum": None}, ["poison"])

    changed = json.loads(OLD_FILE.read_text())
    changed["parameters"][0]["value"]["definition"]["max-length"] = 3
    server.flags = definitions_flags(tmp_path, changed)
    api = Api(server.restart().http_url)
    assert (policies_by_queue(api), legacy(api)) == ({**AS_STORED, "classic": None, "quorum": None}, [])


def test_policy_that_the_release_dropped_from_the_file_displaces_no_stored_one(new_server, tmp_path):
    server = new_server(flags=["--definitions", OLD_FILE])
    unpack("4-policies", server.data_dir)

    def start():
        api = Api(server.start().http_url)
        found = [api.get(path)["policy"] for path in ("queues/%2F/plain", "exchanges/%2F/plain-x")]
        assert api.status("GET", "policies/%2F/for-nothing") == 200
        return found

    for _ in range(2):
        assert start() == ["plain", "plain"]
        assert server.wait_for_log(policy='"for-queue"')["displaced"] == '"plain"'
        server.stop()

    # A policy that changes with the file may count on those above it.
    changed = json.loads(OLD_FILE.read_text())
    changed["policies"][2]["definition"]["message-ttl"] = 0
    server.flags = definitions_flags(tmp_path, changed)
    assert start() == ["for-queue", "for-exchange"]


def test_reach_and_protection_come_along_into_a_cluster(new_cluster):
    """Nodes 2 and 3 get the catalog as an image, and load the old file without having had a catalog."""
    cluster = new_cluster(flags=["--definitions", OLD_FILE])
    unpack("4-policies", cluster[1].data_dir)
    cluster[1].id = None
    api = Api(cluster[1].start().http_url)
    api.put("policies/%2F/lazy", api.get("policies/%2F/lazy"))
    api.post("vhosts/%2F/deletion/protection", {})
    cluster.stop(1)
    cluster[1].id = 1
    for begin in cluster.start, cluster.restart:
        for api in (Api(node.http_url) for node in begin()):
            assert (policies_by_queue(api), legacy(api)) == ({**AS_STORED, "quorum": None}, ["poison"])
            assert pick(api.get("vhosts/%2F"), "protected_from_deletion") == (True,)
