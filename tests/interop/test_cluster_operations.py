"""Watching and changing a cluster through the HTTP API, the commands and the metrics."""

import time

import pytest
from pika import spec

from accounts import password_of, user
from client import numbered
from cluster import SETTLE_S
from manage import Commands
from management import TAKE, Api, escape, message, names, pick
from operating import QUORUM, Operator, Publisher
from waiting import until

ALL = 1, 2, 3
CHANGES = [(method, path) for method in ("PUT", "DELETE") for path in ("cluster/nodes/2", "cluster/nodes/2/drain")]


@pytest.fixture
def operator(cluster):
    instance = Operator(cluster)
    instance.wait_until_whole()
    return instance


def test_every_node_gives_the_same_status(operator, cluster):
    operator.declare(2, "plain")
    operator.declare(3, "safe", QUORUM)
    operator.wait_until_whole()

    for id in ALL:
        api = operator.api(id)
        status, nodes = api.get("cluster"), api.get("nodes")
        assert pick(status, "node", "has_majority") == (operator.name(id), True)
        assert status["name"] == operator.api(1).get("cluster-name")["name"] == api.get("overview")["cluster_name"]
        assert names(status["nodes"]) == names(nodes) == operator.names(*ALL)
        assert [
            pick(node, "address", "standing", "classic_queues", "leaders", "replicas") for node in status["nodes"]
        ] == [(cluster.address(id), "active", int(id == 2), int(id == 3), 1) for id in ALL]
        assert sum(node["catalog_leader"] for node in status["nodes"]) == 1
        assert [pick(node, "running", "os_pid", "processors") for node in nodes] == [
            (True, str(node.process.pid), node.shards) for node in cluster
        ]
        assert api.get(f"nodes/{operator.name(2)}")["db_dir"] == str(cluster[2].data_dir)
        assert operator.check(id, "node-is-quorum-critical") == (200, {"status": "ok"})

    shardmq = operator.commands(1)
    shown = shardmq("cluster", "status")
    for words in "all in order", "leads the catalog", *operator.names(*ALL):
        assert words in shown
    assert names(shardmq.json("cluster")["nodes"]) == operator.names(*ALL)
    assert f"{operator.name(1)} (3 of 3 nodes running)" in shardmq("status")
    assert [pick(row, "NAME", "NODE") for row in shardmq.table("queues")] == [
        ("plain", operator.name(2)),
        ("safe", operator.name(3)),
    ]


def test_every_node_shows_the_queues_and_clients_of_all_and_the_metrics_count_them_once(operator, cluster):
    plain, safe = operator.declare(2, "plain"), operator.declare(3, "safe", QUORUM)
    cluster.broker(1).fill([plain, safe], 7)
    consumer = cluster.broker(3).wire()
    consumer.qos(2)
    consumer.consume(plain)
    for _ in range(2):
        consumer.expect(spec.Basic.Deliver)
    depth = {"messages_ready": 5, "messages_unacknowledged": 2, "consumers": 1}

    for id in ALL:
        queue = operator.expect(id, "queues/{v}/plain", node=operator.name(2), state="running", **depth)
        (details,) = queue["consumer_details"]
        assert pick(details["channel_details"], "node", "peer_port") == (
            operator.name(3),
            consumer.sock.getsockname()[1],
        )
        group = {"leader": operator.name(3), "members": operator.names(*ALL), "online": operator.names(*ALL)}
        operator.expect(id, "queues/{v}/safe", messages=7, lag=dict.fromkeys(operator.names(*ALL), 0), **group)
        api = operator.api(id)
        overview = api.get("overview")
        assert (overview["queue_totals"]["messages"], overview["message_stats"]["publish"]) == (14, 14)
        assert pick(overview["object_totals"], "queues", "consumers") == (2, 1)
        assert api.get("vhosts/{v}")["messages"] == 14
        assert api.get("exchanges/{v}/amq.default")["message_stats"]["publish_in"] == 14

    own = {1: {}, 2: {plain: 7}, 3: {safe: 7}}
    for id in ALL:
        assert operator.metric(id, "rabbitmq_detailed_queue_messages", "queue") == own[id]
        assert sum(shard["messages"] for shard in operator.api(id).get("shards")) == sum(own[id].values())
        assert operator.metric(id, "rabbitmq_identity_info", "rabbitmq_node") == {operator.name(id): 1}
    for name, values in {"leaders": [0, 0, 1], "replicas": [1, 1, 1], "majority": [1, 1, 1]}.items():
        assert [operator.metric(id, f"shardmq_cluster_{name}") for id in ALL] == values
    assert sum(operator.metric(id, "shardmq_cluster_catalog_leader") for id in ALL) == 1
    assert sum(operator.metric(id, "rabbitmq_global_messages_received_total") for id in ALL) == 14

    api, connection = operator.api(1), details["channel_details"]["connection_name"]
    assert api.get(f"connections/{escape(connection)}/channels")[0]["messages_unacknowledged"] == 2
    api.delete(f"connections/{escape(connection)}", headers={"X-Reason": "from afar"})
    assert "from afar" in consumer.expect(spec.Connection.Close).method.reply_text

    def has_a_rate():
        api.post("exchanges/{v}/amq.default/publish", message(safe))
        return api.get("queues/{v}/safe")["message_stats"]["publish_details"]["rate"] > 0

    until(has_a_rate, SETTLE_S)


def test_what_is_out_of_reach_is_shown_as_such(operator, cluster):
    operator.declare(3, "plain")
    operator.declare(1, "safe", QUORUM)
    operator.wait_until_whole()
    api, shardmq = operator.api(1), operator.commands(1)

    cluster.kill(3)
    cluster.broker(1).fill(["safe"], 3)
    queue = operator.expect(1, "queues/{v}/safe", online=operator.names(1, 2), members=operator.names(*ALL), messages=3)
    assert queue["lag"][operator.name(3)] > 0
    operator.expect(1, "queues/{v}/plain", state="down", node=operator.name(3), messages=None)
    api.refused(404, "POST", "queues/{v}/plain/get", TAKE, "its node is down")
    api.refused(400, "POST", "exchanges/{v}/amq.default/publish", message("plain"), "out of reach")
    status = operator.expect(1, "cluster", unavailable_queues=1, under_replicated_queues=1, has_majority=True)
    assert names(status["troubled_queues"]) == ["plain", "safe"]
    assert [node["running"] for node in api.get("nodes")] == [True, True, False]
    assert api.status("GET", f"healthchecks/node/{operator.name(3)}") == 503
    assert "1 out of reach, 1 short of replicas" in shardmq("cluster")
    assert operator.metric(1, "shardmq_cluster_member_up", "member") == dict(zip(operator.names(*ALL), [1, 1, 0]))
    assert operator.metric(1, "shardmq_cluster_member_lag_entries", "member")[operator.name(3)] > 0
    assert operator.metric(1, "shardmq_cluster_under_replicated_queues") == 1

    code, answer = operator.check(2, "node-is-quorum-critical")
    assert (code, names(answer["queues"])) == (503, ["safe"])
    warning = "stopping it now would leave the catalog and 1 quorum queue without a majority"
    shardmq.fails("cluster", "drain", "2", "--yes", status=3, saying=[warning])

    cluster.kill(2)
    operator.expect(1, "queues/{v}/safe", state="minority", leader=None, online=operator.names(1), messages=None)
    operator.expect(1, "cluster", has_majority=False, unavailable_queues=2)
    until(lambda: operator.metric(1, "shardmq_cluster_leaderless_replicas") == 1, SETTLE_S)
    assert operator.metric(1, "shardmq_cluster_majority") == 0
    code, answer = operator.check(1, "ready-to-serve-clients")
    assert (code, answer["reason"]) == (503, "this node is cut off from the majority of its cluster")
    cluster.start(2)
    until(lambda: operator.check(1, "ready-to-serve-clients")[0] == 200, SETTLE_S)


def test_a_frozen_node_delays_one_request_and_hangs_none(new_cluster):
    cluster = new_cluster(peer_timeout="100s").start()
    operator = Operator(cluster)
    operator.declare(3, "plain")
    operator.wait_until_whole()
    api = operator.api(1)

    cluster[3].freeze()
    operator.expect(1, "queues/{v}/plain", state="down")
    start = time.monotonic()
    for path in ["overview", "connections", "exchanges", "vhosts", "cluster"] * 2:
        api.get(path)
    assert time.monotonic() - start < 15, "each has waited for the node"
    assert [node["running"] for node in api.get("nodes")] == [True, True, False]

    cluster[3].thaw()
    operator.expect(1, "queues/{v}/plain", state="running")


def test_an_alarm_is_local_to_its_node_but_fails_the_check_of_all(new_cluster):
    cluster = new_cluster(2)
    cluster[2].flags = "--disk-free-min", "1000TB"
    operator = Operator(cluster.start())
    alarms = [{"node": operator.name(2), "resource": "disk"}]
    for id, check in (1, "alarms"), (2, "alarms"), (2, "local-alarms"):
        until(lambda id=id, check=check: operator.check(id, check)[1].get("alarms") == alarms, SETTLE_S)
        assert operator.check(id, check)[0] == 503
    assert operator.check(1, "local-alarms") == (200, {"status": "ok"})
    assert [node["disk_free_alarm"] for node in operator.api(1).get("nodes")] == [False, True]


def test_a_node_is_not_in_service_until_it_has_joined(new_cluster):
    cluster = new_cluster(2)
    cluster[1].start()
    operator = Operator(cluster)
    for check in "is-in-service", "ready-to-serve-clients":
        assert operator.check(1, check) == (503, {"status": "failed", "reason": "this node has not joined its cluster"})
    assert [operator.metric(1, f"shardmq_cluster_{name}") for name in ("in_service", "majority")] == [0, 0]
    operator.commands(1).fails("cluster", "status", saying=["has not joined its cluster"])
    cluster.start(2)
    until(lambda: operator.check(1, "ready-to-serve-clients")[0] == 200, SETTLE_S)


def test_a_fourth_node_gets_new_queues(operator, cluster):
    for id in ALL:
        operator.declare(id, f"old{id}")
    shardmq, peers = operator.commands(2), ",".join(f"{id}={cluster.address(id)}" for id in (*ALL, 4))
    assert (
        shardmq("cluster", "add", "4", cluster.address(4))
        == f"added node 4; start it with --node-id 4, and from now on every node with --peers {peers}\n"
    )
    assert shardmq("cluster", "add", "4", cluster.address(4)) == "node 4 is a member already\n"
    assert operator.nodes(1, "standing")[4] == "joining"

    cluster.add(4)
    cluster.start(4)
    operator.wait_until_whole()
    broker = cluster.broker(1)

    def lands_on_the_new_node():
        queue = broker.queue(QUORUM)
        broker.fill([queue], 2)
        return operator.expect(4, f"queues/{{v}}/{queue}", messages=2)["leader"] == operator.name(4)

    until(lands_on_the_new_node, SETTLE_S)
    assert operator.nodes(3, "standing") == dict.fromkeys((*ALL, 4), "active")


def test_one_node_grows_to_three_and_so_do_its_quorum_queues(new_cluster):
    cluster = new_cluster(1).start()
    operator = Operator(cluster)
    cluster.broker(1).fill([operator.declare(1, "safe", QUORUM)], 50)
    assert operator.check(1, "node-is-quorum-critical") == (200, {"status": "ok", "reason": "single node cluster"})
    operator.commands(1).fails("cluster", "remove", "1", "--yes", saying=["the last node cannot be removed"])

    for id in 2, 3:
        assert operator.api(1).status("PUT", f"cluster/nodes/{id}", {"address": cluster.address(id)}) == 201
        cluster.add(id)
        cluster.start(id)
    operator.expect(3, "queues/{v}/safe", online=operator.names(*ALL), lag=dict.fromkeys(operator.names(*ALL), 0))

    cluster.kill(1)
    operator.expect(2, "queues/{v}/safe", state="running", online=operator.names(2, 3))
    assert cluster.broker(3).bodies("safe") == numbered(50)


@pytest.mark.parametrize("condition", ["live", "dead"])
def test_removing_a_node_loses_no_confirmed_message(new_cluster, condition):
    cluster = new_cluster(4).start()
    operator = Operator(cluster)
    operator.wait_until_whole()
    queues = [operator.declare(id, f"safe{id}", QUORUM) for id in (1, 2, 3)]
    operator.declare(1, "plain")
    operator.wait_until_whole()
    shardmq = operator.commands(2)

    with Publisher(cluster, queues) as publisher:
        if condition == "dead":
            cluster.kill(1)
            publisher.wait_for_more()
        shardmq.fails("cluster", "remove", "1", "--yes", saying=['only copy of 1 classic queue ("plain"', "--force"])
        shardmq.fails("cluster", "remove", "1", "--force", saying=["delete its 1 classic queue", "--yes"])
        assert shardmq.json("cluster", "remove", "1", "--force", "--yes") == {"result": "removed node 1"}
        assert list(operator.nodes(2, "id")) == [2, 3, 4]
        if condition == "live":
            assert cluster[1].wait() > 0
            assert "removed" in cluster[1].output
        publisher.wait_for_more()

    assert names(operator.api(2).get("queues")) == queues
    for queue in queues:
        operator.expect(4, f"queues/{{v}}/{queue}", members=operator.names(2, 3, 4), online=operator.names(2, 3, 4))
    publisher.check_nothing_is_lost(cluster.broker(4))


def test_a_rolling_restart_with_drains_loses_no_confirmed_message(operator, cluster):
    queues = [operator.declare(id, f"safe{id}", QUORUM) for id in ALL]
    with Publisher(cluster, queues) as publisher:
        for id in ALL:
            operator.wait_until_whole()
            said = operator.commands(id).json("cluster", "drain", str(id), "--yes")
            assert said == {"result": f"drained node {id}; it can be stopped"}
            assert (operator.nodes(id, "leaders")[id], operator.nodes(id, "catalog_leader")[id]) == (0, False)
            publisher.wait_for_more()
            cluster.restart(id)
            # A node that has joined must still get its lease, which is why the upgrade steps wait here too.
            until(lambda id=id: operator.check(id, "ready-to-serve-clients")[0] == 200, SETTLE_S)
            publisher.wait_for_more()
    publisher.check_nothing_is_lost(cluster.broker(1))


def test_an_idle_queue_is_handed_over_to_a_node_that_has_restarted(operator, cluster):
    queue = operator.declare(1, "idle", QUORUM)
    operator.wait_until_whole()
    for id in 2, 3:
        cluster.restart(id)
        operator.wait_until_whole()
    operator.commands(1)("cluster", "drain", "1", "--yes")
    assert operator.api(2).get(f"queues/%2F/{queue}")["leader"] in operator.names(2, 3)


def test_a_drain_is_not_done_while_a_queue_is_between_two_leaders(operator):
    for id in ALL:
        operator.declare(id, f"safe{id}", QUORUM)
    for id in ALL:
        operator.wait_until_whole()
        api, deadline = operator.api(id), time.monotonic() + SETTLE_S
        api.put(f"cluster/nodes/{id}/drain", {})
        # Without a pause, as an election is over in milliseconds.
        while (status := api.get("cluster"))["nodes"][id - 1]["movable_leaders"]:
            assert time.monotonic() < deadline
        assert status["unavailable_queues"] == 0
        api.delete(f"cluster/nodes/{id}/drain")


def test_a_drained_node_is_out_of_service_until_it_is_resumed(operator, cluster):
    operator.declare(2, "plain")
    shardmq, client = operator.commands(1), cluster.broker(2).wire()
    shardmq.fails("cluster", "drain", "2", saying=["close its clients' connections", "--yes"])
    assert "its 1 classic queue will be out of reach" in shardmq.run("cluster", "drain", "2", "--yes").stdout

    client.expect(spec.Connection.Close)
    for check in "is-in-service", "ready-to-serve-clients":
        assert operator.check(2, check) == (503, {"status": "failed", "reason": "this node is drained"})
    assert [node["being_drained"] for node in operator.api(3).get("nodes")] == [False, True, False]
    assert operator.metric(2, "shardmq_cluster_in_service") == 0

    assert shardmq("cluster", "resume", "2") == "resumed node 2\n"
    assert operator.check(2, "is-in-service")[0] == 200
    assert cluster.broker(2).ready("plain") == 0


def test_bad_input_and_missing_tags_change_nothing(operator, cluster):
    api, shardmq, address = operator.api(1), operator.commands(1), {"address": cluster.address(9)}
    for method, path in CHANGES:
        for id in "0", "256", "-1", "two":
            api.refused(400, method, path.replace("2", id), address, "1 to 255")
    for method, path in CHANGES[1:]:
        api.refused(404, method, path.replace("2", "9"), None, "no node 9")
    for bad in "", "localhost", "localhost:0", "localhost:65536", "a b:1", "<b>:1", "x" * 300 + ":1", 5, None:
        api.refused(400, "PUT", "cluster/nodes/9", {"address": bad})
    api.refused(400, "PUT", "cluster/nodes/9", {}, "address")
    api.refused(400, "PUT", "cluster/nodes/9", b"{", "JSON")
    api.refused(400, "PUT", "cluster/nodes/2", address, "node 2 is a member already")
    api.refused(400, "PUT", "cluster/nodes/9", {"address": cluster.address(3)}, "node 3 is a member already")
    api.refused(404, "GET", "nodes/nobody")

    for tag, status in ("management", 401), ("monitoring", 200):
        api.put(f"users/{tag}", user(tag, tag))
        limited = operator.api(1, login=(tag, password_of(tag)))
        assert limited.status("GET", "cluster") == status
        assert [limited.status(*change, address) for change in CHANGES] == [401] * 4

    for verb in "remove", "drain", "resume":
        shardmq.fails("cluster", verb, "9", "--yes", saying=["there is no node 9"])
        shardmq.fails("cluster", verb, "0", status=2, saying=["1 to 255"])
    shardmq.fails("cluster", "add", "9", "localhost", status=2, saying=["expected an address"])
    shardmq.fails("cluster", "add", "2", cluster.address(9), saying=["cannot add node 2", "a member already"])
    shardmq.fails("cluster", "remove", "1", "--yes", saying=["give another node in --url"])
    assert operator.nodes(1, "standing") == dict.fromkeys(ALL, "active")


def test_a_single_broker_says_that_it_is_in_no_cluster(new_server):
    url = new_server().start().http_url
    api, shardmq = Api(url), Commands(url)
    for method, path in ("GET", "cluster"), *CHANGES:
        api.refused(404, method, path, None, "in no cluster")
    for arguments in ["status"], ["add", "2", "127.0.0.1:1"], ["remove", "2"], ["drain", "2"], ["resume", "2"]:
        shardmq.fails("cluster", *arguments, saying=["is in no cluster", "--node-id"])
    api.put("queues/{v}/plain")
    assert {"NODE", "STATE"} & set(shardmq.table("queues")[0]) == set()
    assert "shardmq_cluster_" not in api.send("GET", "/metrics").text
