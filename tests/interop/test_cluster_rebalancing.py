"""Replicas and leaders that move: by rebalancing, by `target-group-size`, and by RabbitMQ's routes."""

import tarfile

from accounts import password_of, user
from cluster import SETTLE_S
from growing import GroupWatcher, grow, spread
from ledger import Ledger
from management import Api, pick
from operating import QUORUM, Operator
from server import REPOSITORY
from waiting import until

GROW_ALL = {"vhost_pattern": ".*", "queue_pattern": ".*", "strategy": "all"}


def replicas(queue, verb):
    return f"queues/quorum/{{v}}/{queue}/replicas/{verb}"


def on_node(name, verb):
    return f"queues/quorum/replicas/on/{name}/{verb}"


def test_three_nodes_grow_to_five_and_rebalance_under_load(cluster):
    operator = Operator(cluster)
    with Ledger(cluster) as ledger:
        grow(cluster, 4, 5)
        with GroupWatcher(operator.api(1)) as watcher:
            result = operator.commands(2).json("cluster", "rebalance")["result"]
        assert result.startswith("moved 6 replicas and ") and result.endswith("the cluster is even")
        assert min(watcher.voters) == 3 and max(watcher.moves) <= 4
        assert sorted(operator.nodes(1, "replicas").values()) == [3, 3, 4, 4, 4]
        assert spread(operator.nodes(1, "leaders")) == 1
        ledger.carry_on_without([], since=0)
    assert operator.api(3).status("POST", "rebalance/queues") == 204


def test_an_operator_chooses_replicas_and_the_choice_lasts(new_cluster):
    cluster = new_cluster(2).start()
    operator, api = Operator(cluster), Operator(cluster).api(1)
    queues = [operator.declare(1, name, QUORUM) for name in ("jobs", "mail")]
    bodies = [b"the first", b"the second"]
    cluster.broker(1).store(["jobs"], bodies[:1])
    until(lambda: cluster[1].holds(bodies[0]), SETTLE_S)

    def members(queue):
        return api.get(f"queues/{{v}}/{queue}")["members"]

    rows = api.get("queues/quorum/{v}/jobs/status")
    assert [pick(row, "Node Name", "Raft State", "Membership") for row in rows] == [
        (operator.name(1), "leader", "voter"),
        (operator.name(2), "follower", "voter"),
    ]
    assert rows[0]["Last Log Index"] >= rows[0]["Commit Index"] >= rows[0]["Last Applied"] > 1

    assert api.status("DELETE", replicas("jobs", "delete"), {"node": operator.name(1)}) == 202
    assert members("jobs") == operator.names(2)
    until(lambda: not cluster[1].holds(bodies[0]), SETTLE_S)
    api.refused(503, "DELETE", replicas("jobs", "delete"), {"node": operator.name(2)}, "last_node")
    cluster.broker(1).store(["jobs"], bodies[1:])
    assert api.status("DELETE", on_node(operator.name(1), "shrink")) == 202

    cluster.restart()
    api = operator.api(1)
    for queue in queues:
        operator.expect(1, f"queues/{{v}}/{queue}", state="running", members=operator.names(2))
    saying = ["moved 0 replicas", "from 0 to 2 replicas", '"jobs" in vhost "/": an operator has chosen']
    operator.commands(1).fails("cluster", "rebalance", status=3, saying=saying)

    assert api.status("POST", on_node(operator.name(1), "grow"), {**GROW_ALL, "strategy": "even"}) == 204
    assert api.status("POST", on_node(operator.name(1), "grow"), {**GROW_ALL, "queue_pattern": "^m"}) == 204
    assert [members(queue) for queue in queues] == [operator.names(2), operator.names(1, 2)]
    assert api.status("POST", replicas("jobs", "add"), {"node": operator.name(1)}) == 204
    assert api.status("DELETE", on_node(operator.name(2), "shrink")) == 202
    assert members("jobs") == operator.names(1)
    cluster.restart(1).broker(1).expect_bodies("jobs", bodies)


def test_queues_grow_to_the_highest_target_group_size(cluster):
    operator, alone = Operator(cluster), {**QUORUM, "x-quorum-initial-group-size": 1}
    api = operator.api(1)
    operator.declare(1, "by-argument", {**alone, "x-quorum-target-group-size": 2})
    for name in "by-policy", "by-both", "by-none":
        operator.declare(1, name, alone)
    api.put("policies/{v}/user", {"pattern": "policy|both", "definition": {"target-group-size": 2}})
    api.put("operator-policies/{v}/operator", {"pattern": "both", "definition": {"target-group-size": 3}})
    for name, size in {"by-argument": 2, "by-policy": 2, "by-both": 3, "by-none": 1}.items():
        cluster.wait_until_replicated(name, size)
    assert api.get("queues/{v}/by-both")["effective_policy_definition"] == {"target-group-size": 3}
    for bad in 0, "three":
        policy = {"pattern": "x", "definition": {"target-group-size": bad}}
        api.refused(400, "PUT", "policies/{v}/bad", policy, "target-group-size")


def test_a_dead_node_is_removed_only_with_consent_to_what_is_lost(cluster):
    operator = Operator(cluster)
    operator.declare(3, "plain")
    operator.declare(3, "single", {**QUORUM, "x-quorum-initial-group-size": 1})
    operator.declare(3, "pair", {**QUORUM, "x-quorum-initial-group-size": 2})
    operator.declare(3, "safe", QUORUM)
    operator.wait_until_whole()
    cluster.broker(3).store(["pair", "safe"], [b"m"])
    cluster.kill(3)
    until(lambda: not operator.nodes(1, "reachable")[3], SETTLE_S)
    api, shardmq = operator.api(1), operator.commands(1)
    assert api.get("queues/quorum/{v}/safe/status")[2]["Raft State"] == "nodedown"
    api.refused(503, "POST", replicas("safe", "add"), {"node": operator.name(3)}, "node_not_running")

    api.refused(400, "DELETE", "cluster/nodes/3", None, "'plain'", "'single'", "'pair'", "force")
    named = ['1 classic queue ("plain"', '1 quorum queue ("single"', '1 quorum queue ("pair"']
    refusal = shardmq.fails("cluster", "remove", "3", "--yes", saying=[*named, "--force", "queues convert NAME"])
    assert "safe" not in refusal.stderr
    shardmq.fails("cluster", "remove", "3", "--force", saying=[*named, "--yes"])
    assert shardmq.json("cluster", "remove", "3", "--force", "--yes") == {"result": "removed node 3"}

    assert [queue["name"] for queue in api.get("queues")] == ["pair", "safe"]
    for queue in "pair", "safe":
        cluster.wait_until_replicated(queue, 2)
        cluster.broker(2).expect_bodies(queue, [b"m"])


def test_before_the_upgrade_is_complete_nothing_moves_but_a_dead_node_can_go(new_cluster):
    cluster = new_cluster(shards=[1, 2, 3])
    with tarfile.open(REPOSITORY / "tests/formats/4-cluster/data.tar.gz") as archive:
        archive.extractall(cluster.folder, filter="data")
    operator = Operator(cluster.start(1, 2))
    api, shardmq = operator.api(1), operator.commands(1)
    api.put("cluster/nodes/4", {"address": cluster.address(4)})  # it never starts, and so holds the level back
    cluster.start(3)
    operator.declare(3, "single", {**QUORUM, "x-quorum-initial-group-size": 1})
    shardmq.fails("cluster", "rebalance", saying=["needs feature level 2", "node 4"])
    api.refused(400, "POST", replicas("single", "add"), {"node": operator.name(1)}, "needs feature level 2")

    cluster.kill(3)
    until(lambda: not operator.nodes(1, "reachable")[3], SETTLE_S)
    api.refused(400, "DELETE", "cluster/nodes/3", None, "'single'")
    assert shardmq.json("cluster", "remove", "3", "--force", "--yes") == {"result": "removed node 3"}
    assert api.status("GET", "queues/{v}/single") == 404


def test_the_routes_on_a_single_broker_with_bad_input_and_without_rights(site):
    api, node = site.api, site.api.get("overview")["node"]
    api.put("queues/{v}/safe", {"durable": True, "arguments": QUORUM})
    api.put("queues/{v}/plain", {"durable": True})
    assert [pick(row, "Node Name", "Raft State") for row in api.get("queues/quorum/{v}/safe/status")] == [
        (node, "leader")
    ]
    changes = [
        ("POST", "rebalance/queues", None, 204),
        ("DELETE", "rebalance/queues", None, 204),
        ("POST", replicas("safe", "add"), {"node": node}, 204),
        ("DELETE", replicas("safe", "delete"), {"node": node}, 503),
        ("POST", on_node(node, "grow"), GROW_ALL, 204),
        ("DELETE", on_node(node, "shrink"), None, 202),
    ]
    assert [api.status(*request) for *request, _ in changes] == [status for *_, status in changes]

    assert api.send("GET", "queues/quorum/{v}/plain/status").json()["reason"] == "classic_queue_not_supported"
    api.refused(404, "GET", "queues/quorum/{v}/missing/status")
    api.refused(404, "POST", replicas("missing", "add"), {"node": node})
    api.refused(503, "POST", replicas("plain", "add"), {"node": node}, "classic_queue_not_supported")
    api.refused(400, "POST", replicas("safe", "add"), {}, "node")
    api.refused(400, "POST", replicas("safe", "add"), {"node": "nobody"}, "not a cluster member")
    api.refused(400, "POST", replicas("safe", "add"), {"node": node, "membership": "non_voter"}, "non_voter")
    api.refused(404, "DELETE", on_node("nobody", "shrink"))
    api.refused(400, "POST", on_node(node, "grow"), {**GROW_ALL, "strategy": "odd"}, "odd")
    api.refused(400, "POST", on_node(node, "grow"), {**GROW_ALL, "queue_pattern": "("}, "invalid pattern")

    name = f"watcher-{site.vhost}"
    api.post("definitions", {"users": [user(name, "monitoring", "policymaker")]})
    watcher = Api(api.url, (name, password_of(name)), site.vhost)
    assert {watcher.status(*request) for *request, _ in changes} == {401}
    assert watcher.status("GET", "queues/quorum/{v}/safe/status") == 401
    api.put(f"permissions/{{v}}/{name}", {"configure": "", "write": "", "read": ""})
    assert watcher.status("GET", "queues/quorum/{v}/safe/status") == 200
    api.delete(f"users/{name}")
