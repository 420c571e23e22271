"""No request locks every administrator out, and an offline command lets one back in."""

from concurrent.futures import ThreadPoolExecutor

from accounts import definitions_flags, password_of, user
from auditing import lines, logged
from cluster import SETTLE_S
from manage import Commands
from management import Api
from operating import Operator
from storage import DataFolder
from waiting import until

RESET = "users", "reset-administrator"


def log_in(server, name, password=None):
    return Api(server.http_url, (name, password or password_of(name)))


def test_the_last_administrator_stays_until_there_is_another(new_server):
    server = new_server().start()
    api = log_in(server, "guest")
    api.put("users/no-password", {"tags": "administrator"})
    api.put("users/watcher", user("watcher", "monitoring"))
    demoted = {"users": [user("guest", "monitoring")]}
    for method, path, body, query in [
        ("PUT", "users/guest", user("guest", "monitoring"), {}),
        ("PUT", "users/guest", {"tags": "administrator"}, {}),
        ("PUT", "users/guest", {"password_hash": ""}, {}),
        ("DELETE", "users/guest", None, {}),
        ("POST", "users/bulk-delete", {"users": ["watcher", "guest"]}, {}),
        ("POST", "definitions", demoted, {}),
        ("POST", "definitions", demoted, {"dry_run": "true"}),
    ]:
        api.refused(400, method, path, body, "no administrator", "'guest'", **query)
    assert api.get("whoami")["tags"] == ["administrator"] and api.get("users/watcher")

    api.put("users/guest", user("guest", "administrator", "impersonator"))
    api.post("definitions", {"users": [user("guest"), user("ops", "administrator")]})
    log_in(server, "ops").delete("users/guest")
    log_in(server, "ops").refused(400, "DELETE", "users/ops", None, "'ops'")


def test_reset_in_a_stopped_brokers_folder(new_server, tmp_path):
    server = new_server().start()
    log_in(server, "guest").put("users/ops", user("ops", "impersonator"))
    shardmq, folder = Commands(server.http_url), ("--data-dir", server.data_dir)
    shardmq.fails(*RESET, "ops", *folder, stdin="new one\n", saying=["in use"])
    server.stop()
    shardmq.fails(*RESET, "ops", "--data-dir", tmp_path, stdin="new one\n", saying=["not a shardmq data folder"])
    shardmq.fails(*RESET, "ops", *folder, saying=["password", "missing"])
    other, reset = tmp_path / "other", server.data_dir / "administrator-reset"
    other.write_text("kept")
    reset.with_suffix(".unfinished").symlink_to(other)
    assert "next start" in shardmq(*RESET, "ops", *folder, stdin="new one\n")
    assert b"new one" not in reset.read_bytes() and reset.stat().st_mode & 0o777 == 0o600
    assert other.read_text() == "kept"
    assert DataFolder(server.data_dir).check()[0] == 0

    logged(server.start(), "user.reset", name="ops")
    api = log_in(server, "ops", "new one")
    assert api.get("whoami")["tags"] == ["impersonator", "administrator"]
    api.put("users/ops", {"password": "later"})
    server.kill()
    assert log_in(server.start(), "ops", "later").get("users") and not lines(server, "user.reset")


def test_a_cluster_keeps_one_of_two_administrators_and_takes_a_reset_through_one_node(cluster):
    Operator(cluster).expect(1, "cluster", feature_level=2)
    apis = {"guest": log_in(cluster[1], "guest"), "ops": log_in(cluster[2], "ops")}
    apis["guest"].put("users/ops", user("ops", "administrator"))
    assert apis["ops"].get("whoami")
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(lambda name: apis[name].status("DELETE", f"users/{name}"), apis)) == [204, 400]

    shardmq = Commands(cluster[3].http_url)
    cluster.stop(3)
    shardmq(*RESET, "rescue", "--data-dir", cluster[3].data_dir, stdin="new one\n")
    cluster.start(3)
    logged(cluster[3], "user.reset", name="rescue")
    for node in cluster:
        node_api = log_in(node, "rescue", "new one")
        until(lambda api=node_api: api.status("GET", "users") == 200)
    assert not (cluster[3].data_dir / "administrator-reset").exists()


def test_a_reset_waits_for_a_majority_and_is_not_repeated_by_a_node_that_missed_its_outcome(new_cluster, tmp_path):
    cluster = new_cluster(proxied=True).start()
    node, shardmq = cluster[3], Commands(cluster[3].http_url)
    cluster.stop(3)
    shardmq(*RESET, "rescue", "--data-dir", node.data_dir, stdin="new one\n")
    cluster.partition(3)
    node.spawn().wait_for_log(message="ready")
    node.kill()
    log_in(cluster[1], "guest").put("users/meanwhile", {"tags": ""})

    # Links are encrypted, so the request to join is told by the size of the definitions that it carries.
    size = 8000
    node.flags = definitions_flags(tmp_path, {"global_parameters": [{"name": "large", "value": "x" * size}]})

    def freeze_when_it_asks_to_join(data):
        if len(data) > size:
            node.freeze()
        return data

    proxies = [proxy for ends, proxy in cluster.proxies.items() if 3 in ends]
    for proxy in proxies:
        proxy.alter = freeze_when_it_asks_to_join
    cluster.open_proxies()
    node.spawn()
    api = log_in(cluster[1], "rescue", "new one")
    until(lambda: api.status("GET", "users") == 200, SETTLE_S)
    assert not node.joined
    for proxy in proxies:
        proxy.alter = None
    node.kill()
    api.put("users/rescue", {"password": "later"})
    cluster.start(3)
    assert log_in(node, "rescue", "later").get("users")
