"""The routes that RabbitMQ's frameworks, monitoring agents and upgrade scripts ask for."""

import base64
import hashlib

import pika
import pytest

from accounts import password_of
from cluster import SETTLE_S
from features import QUORUM
from management import Api, names, pick
from metrics import Scrape
from operating import Operator
from waiting import until

LEADERS = "health/checks/quorum-queues-without-elected-leaders"
CLUSTER_SIZE = "health/checks/reached-target-cluster-size"


@pytest.fixture
def node(site):
    return site.api.get("overview")["node"]


def attempts(api, node, protocol):
    (row,) = [row for row in api.get(f"auth/attempts/{node}") if row["protocol"] == protocol]
    return pick(row, "auth_attempts", "auth_attempts_succeeded", "auth_attempts_failed")


def test_feature_flags_show_what_frameworks_check_before_they_start(site):
    flags = {flag["name"]: flag for flag in site.api.get("feature-flags")}
    # NServiceBus does not start unless stream_queue is enabled, though it declares no stream.
    for name in "stream_queue", "quorum_queue", "detailed_queues_endpoint", "rabbitmq_4.2.0":
        assert flags[name]["state"] == "enabled"
        assert {"desc", "doc_url", "stability", "provided_by"} <= flags[name].keys()
        assert site.api.status("PUT", f"feature-flags/{name}/enable", {}) == 204
    site.api.refused(400, "PUT", "feature-flags/unheard_of/enable", {}, "unsupported")


def test_framework_raises_the_delivery_limit_by_policy_and_reads_it_back(site):
    # NServiceBus does this for each of its queues when it starts.
    site.queue(QUORUM, name="q")
    site.expect("queues/{v}/q", type="quorum", delivery_limit=20, effective_policy_definition={})
    site.policy({"delivery-limit": 100_000}, apply_to="quorum_queues")
    site.expect("queues/{v}/q", policy="p", delivery_limit=100_000)


def test_checks_before_an_upgrade_are_answered(site):
    checks = [f"health/checks/metadata-store/initialized{end}" for end in ("", "/with-data")]
    checks += [f"{LEADERS}/{scope}{end}" for scope in ("all-vhosts", "vhost/{v}") for end in ("/", "/pattern/^q")]
    assert [site.api.get(check) for check in [*checks, CLUSTER_SIZE]] == [{"status": "ok"}] * 7
    phases = {row["name"]: row["deprecation_phase"] for row in site.api.get("deprecated-features")}
    assert pick(phases, "global_qos", "classic_queue_mirroring") == ("permitted_by_default", "removed")


@pytest.mark.shardmq_only("RabbitMQ tells every user of every vhost, and refuses a policy that mirrors")
def test_deprecated_features_are_in_use_while_a_definition_needs_them(site):
    api = site.api_for(site.user("management"))
    site.api.put("queues/{v}/kept", {"durable": True})
    site.ch.queue_declare("", exclusive=True)
    assert api.get("deprecated-features/used") == []
    site.api.put("queues/{v}/q", {"durable": False})
    site.policy({"ha-mode": "all"})
    assert names(api.get("deprecated-features/used")) == ["classic_queue_mirroring", "transient_nonexcl_queues"]
    assert site.api_for(site.user("management", permissions=None)).get("deprecated-features/used") == []


def test_version_and_login_settings_need_no_login(site):
    api = site.api_for(None)
    assert api.get("version") == site.api.get("overview")["rabbitmq_version"]
    assert api.get("auth") == {"oauth_enabled": False}


def test_node_has_a_memory_breakdown_and_names_its_plugins(site, node):
    # Telegraf asks for the breakdown in every round, and reports an error if it is not there.
    memory = site.api.get(f"nodes/{node}/memory")["memory"]
    assert memory["total"]["rss"] > 0 and memory["strategy"] == "rss"
    assert site.api.get(f"nodes/{node}", memory="true")["memory"].keys() == memory.keys()
    shares = site.api.get(f"nodes/{node}/memory/relative")["memory"]
    assert shares["total"] == 100 and 0 < shares["other_system"] <= 100
    assert site.api.status("GET", "nodes/absent@nowhere/memory") == 404
    site.settled(lambda: "rabbitmq_management" in site.api.get(f"nodes/{node}").get("enabled_plugins", []))


def test_memory_of_queues_is_measured_and_logins_are_counted_until_a_reset(new_site):
    site = new_site()
    node = site.api.get("overview")["node"]
    site.publish("", site.queue(name="q"), bytes(1 << 20))
    memory = site.api.get(f"nodes/{node}/memory")["memory"]
    assert memory["queue_procs"] >= 1 << 20 and memory["quorum_queue_procs"] == 0
    assert sum(size for size in memory.values() if isinstance(size, int)) == memory["total"]["rss"]

    user = site.user()
    site.api.delete(f"auth/attempts/{node}")
    assert attempts(site.api, node, "amqp091") == (0, 0, 0)
    for password in password_of(user), password_of(user), "wrong":
        login = pika.PlainCredentials(user, password)
        parameters = pika.ConnectionParameters(site.params.host, site.params.port, site.vhost, login)
        if password == "wrong":
            with pytest.raises(pika.exceptions.ProbableAuthenticationError):
                pika.BlockingConnection(parameters)
        else:
            pika.BlockingConnection(parameters).close()
    assert site.api_for(("guest", "wrong")).status("GET", "whoami") == 401
    assert attempts(site.api, node, "http") == (3, 2, 1)
    assert attempts(site.api, node, "amqp091") == (3, 2, 1)
    assert Scrape(site).total("auth_attempts_failed_total") == 2


def test_hashed_password_makes_a_user_who_can_log_in(site):
    first, second = (site.api.get("auth/hash_password/s%C3%A9cret%2F1")["ok"] for _ in range(2))
    assert first != second
    user = site.user()
    site.api.put(f"users/{user}", {"password_hash": first, "tags": "management"})
    assert [site.api_for((user, word)).status("GET", "whoami") for word in ("sécret/1", "other")] == [200, 401]


@pytest.mark.shardmq_only("RabbitMQ accepts the hash too, but the user cannot log in")
def test_sha512_hash_is_known_by_its_length(site):
    user, salted = site.user(), b"salt" + hashlib.sha512(b"saltwalnut").digest()
    site.api.put(f"users/{user}", {"password_hash": base64.b64encode(salted).decode(), "tags": "management"})
    assert [site.api_for((user, word)).status("GET", "whoami") for word in ("walnut", "other")] == [200, 401]


def test_overview_has_the_cluster_tags(site):
    site.made.append("global-parameters/cluster_tags")
    site.api.put("global-parameters/cluster_tags", {"value": {"region": "north"}})
    assert site.api.get("overview")["cluster_tags"] == {"region": "north"}


def test_starting_a_vhost_that_runs_succeeds(site, node):
    assert site.api.status("POST", f"vhosts/{{v}}/start/{node}") == 204
    site.api.refused(400, "POST", f"vhosts/absent/start/{node}", None, "absent")
    site.api.refused(400, "POST", "vhosts/{v}/start/absent@nowhere", None, "absent@nowhere")


def test_any_node_answers_for_the_others_and_checks_fail_with_them(cluster):
    operator = Operator(cluster)
    api, third = operator.api(1), operator.name(3)
    cluster.broker(3).publish("", operator.declare(3, "heavy"), bytes(1 << 20))
    cluster.broker(1).fill([operator.declare(1, "safe", QUORUM)], 2)
    api.put("users/outsider", {"password": "secret", "tags": "management"})
    outsider = Api(cluster[1].http_url, ("outsider", "secret"))
    operator.wait_until_whole()

    sizes = [api.get(f"nodes/{operator.name(id)}/memory")["memory"]["queue_procs"] for id in (1, 3)]
    assert sizes[0] == 0 and sizes[1] >= 1 << 20
    assert attempts(api, third, "amqp091")[1] > 0
    api.delete(f"auth/attempts/{third}")
    assert attempts(api, third, "amqp091") == (0, 0, 0)
    assert api.status("GET", CLUSTER_SIZE) == api.status("GET", f"{LEADERS}/all-vhosts") == 200
    for node in cluster:
        scrape = Scrape(node, "/metrics/detailed", family="ra_metrics")
        assert scrape.total("detailed_raft_term", vhost="/", queue="safe") > 0
        assert scrape.total("detailed_raft_last_index", vhost="/", queue="safe") > 0

    cluster.kill(2, 3)
    until(lambda: api.send("GET", CLUSTER_SIZE).json().get("online") == 1, SETTLE_S)
    response = api.send("GET", CLUSTER_SIZE)
    assert (response.status_code, response.json()["target"]) == (503, 3)
    until(lambda: api.status("GET", f"{LEADERS}/all-vhosts") == 503, SETTLE_S)
    assert names(api.send("GET", f"{LEADERS}/vhost/%2F/pattern/^sa").json()["queues"]) == ["safe"]
    assert api.status("GET", f"{LEADERS}/all-vhosts/pattern/^other") == 200
    assert outsider.status("GET", f"{LEADERS}/all-vhosts/pattern/^sa") == 200
    assert outsider.status("GET", f"{LEADERS}/vhost/%2F") == 401
    assert api.get(f"nodes/{third}/memory") == {"memory": "not_available"}
    api.refused(503, "GET", f"auth/attempts/{third}", None, third)
    api.refused(400, "POST", f"vhosts/%2F/start/{third}", None, "out of reach")
    assert Scrape(cluster[1]).total("unreachable_cluster_peers_count") == 2
