"""The default delivery limit parks a message that it cannot dead-letter."""

import re

import pytest
from pika import spec

from features import QUORUM, dead_letter_to, deaths, reject
from manage import Commands
from management import Api, pick
from operating import Operator
from waiting import until

pytestmark = pytest.mark.shardmq_only("RabbitMQ drops these messages")
DEFAULT_LIMIT = 20


def park(broker, queue, *bodies):
    """The queue must have nothing ready."""
    for body in bodies:
        broker.publish("", queue, body)
        for _ in range(DEFAULT_LIMIT + 1):
            assert reject(broker, queue, requeue=True)[2] == body
    assert broker.ready(queue) == 0


def browse(api, queue="q", **query):
    return [pick(row, "payload", "parked") for row in api.get(f"queues/{{v}}/{queue}/messages", **query)]


def test_parked_message_is_counted_apart_and_can_be_browsed(site):
    site.queue(QUORUM, name="q")
    park(site, "q", b"a", b"b")
    site.publish("", "q", b"ready")
    queue = site.expect("queues/{v}/q", messages=1, messages_parked=2, messages_dropped=0, message_bytes=5)
    assert "parked" in queue["warnings"][0]
    site.expect("vhosts/{v}", messages=1, messages_parked=2)
    assert browse(site.api) == [("ready", None), ("a", True), ("b", True)]
    assert browse(site.api, offset=2) == [("b", True)]
    assert browse(site.api, parked="true", count=1) == [("a", True)]
    assert browse(site.api, parked="false") == [("ready", None)]
    assert site.bodies("q") == [b"ready"]


def test_parked_message_blocks_if_empty_and_counts_in_a_purge_and_a_deletion(site):
    site.queue(QUORUM, name="q")
    park(site, "q", b"a")
    with site.channel_error(406) as channel:
        channel.queue_delete("q", if_empty=True)
    site.publish("", "q", b"ready")
    site.api.delete("queues/{v}/q/parked")
    assert site.bodies("q") == [b"ready"]
    park(site, "q", b"b")
    assert site.ch.queue_purge("q").method.message_count == 1
    assert browse(site.api) == []
    park(site, "q", b"c")
    assert site.ch.queue_delete("q").method.message_count == 1


def test_commands_name_parked_messages_before_they_delete_any(site):
    site.queue(QUORUM, name="q")
    park(site, "q", b"a", b"b")
    shardmq, vhost = Commands(site.http_url), ("--vhost", site.vhost)
    of_queue = [("queues", verb, "q", *vhost) for verb in ("delete", "purge")]
    for command in *of_queue, ("vhosts", "delete", site.vhost):
        with shardmq.at_terminal(*command) as terminal:
            terminal.answer("0 messages and 2 parked messages", "n")
            assert terminal.status() == 1
    assert shardmq("queues", "browse", "q", *vhost).count("parked") == 2
    site.queue(name="other")
    assert "moved 1 message" in shardmq("queues", "move", "q", "other", "--parked", "--count", "1", *vhost)
    shardmq("queues", "purge", "q", "--parked", "--yes", *vhost)
    assert [browse(site.api), site.bodies("other")] == [[], [b"a"]]


def test_plain_redrive_returns_it_to_its_queue_with_a_new_count_and_leaves_the_backlog(site):
    site.queue(QUORUM, name="q")
    park(site, "q", b"a", b"b")
    site.publish("", "q", b"backlog")
    assert site.api.post("queues/{v}/q/redrive", {}) == {"moved": 2, "left": 0, "reasons": []}
    site.expect("queues/{v}/q", messages=3, messages_parked=0)
    got = [(body, method.redelivered, properties.headers) for method, properties, body in site.messages("q")]
    assert got == [(b"backlog", False, None), (b"a", False, None), (b"b", False, None)]


def test_redrive_that_a_full_queue_refuses_leaves_it_parked(site):
    site.queue({**QUORUM, "x-max-length": 1}, name="q")
    park(site, "q", b"a")
    site.publish("", "q", b"fills it")
    assert pick(site.api.post("queues/{v}/q/redrive", {}), "moved", "left") == (0, 1)
    assert browse(site.api) == [("fills it", None), ("a", True)]


def test_it_is_dead_lettered_once_there_is_a_route_for_it(site):
    site.queue(QUORUM, name="q"), site.queue(name="dead")
    park(site, "q", b"early")
    site.policy({"dead-letter-exchange": "dlx"})
    park(site, "q", b"late")
    assert "'dlx' does not exist" in site.expect("queues/{v}/q", messages_parked=2)["warnings"][0]
    site.exchange("fanout", name="dlx")
    site.ch.queue_bind("dead", "dlx")
    for body in b"early", b"late":
        _, properties, got = site.get("dead")
        assert (got, deaths(properties)) == (body, [("q", "delivery_limit", 1)])
    site.expect("queues/{v}/q", messages=0, messages_parked=0, messages_dropped=0, warnings=[])


def test_full_target_takes_what_the_default_limit_sends_it(site):
    site.queue({"x-max-length": 0, "x-overflow": "reject-publish"}, name="full")
    site.queue({**QUORUM, **dead_letter_to("full")}, name="q")
    park(site, "q", b"a")
    assert site.get("full")[2] == b"a"


def test_limit_that_somebody_has_set_drops(site):
    site.queue({**QUORUM, "x-delivery-limit": DEFAULT_LIMIT}, name="q")
    park(site, "q", b"a")
    site.expect("queues/{v}/q", messages=0, messages_parked=0, messages_dropped_by_reason={"delivery_limit": 1})


def test_it_stays_parked_through_restarts_among_messages_that_do_not(new_site, ending):
    site = new_site()
    site.queue(QUORUM, name="q")
    site.publish("", "q", b"before")
    site.hold("q", 1)
    park(site, "q", b"a")
    site.publish("", "q", b"after")
    for shards in 2, 4:
        site.restart(ending, shards)
        assert browse(site.api) == [("before", None), ("after", None), ("a", True)]
    assert site.bodies("q") == [b"before", b"after"]
    site.end()
    assert site.folder.check()[0] == 0
    site.start()
    assert site.api.post("queues/{v}/q/redrive", {})["moved"] == 1
    site.restart("kill")
    assert browse(site.api) == [("a", None)]


def test_it_is_within_reach_after_a_repair_has_made_its_queue_classic(new_site):
    site = new_site()
    site.queue(QUORUM, name="q")
    park(site, "q", b"a")
    site.end()
    (site.folder.path / "catalog.redb").unlink()
    (queue,) = re.findall(r"recovered-\d+", site.folder.check("--repair")[1])
    api = Api(site.server.start().http_url)
    assert browse(api, queue) == [("a", True)]
    assert api.post(f"queues/{{v}}/{queue}/redrive", {})["moved"] == 1
    assert browse(api, queue) == [("a", None)]


def test_it_stays_parked_through_a_failover_and_on_a_rebuilt_replica(cluster):
    operator, broker = Operator(cluster), cluster.broker(3)
    queue = operator.declare(1, "q", QUORUM)
    park(broker, queue, b"a")
    broker.publish("", queue, b"ready")
    cluster.kill(1)
    operator.expect(3, "queues/{v}/q", messages=1, messages_parked=1)
    cluster[1].wipe()
    cluster.start(1)
    heir = cluster.force_to_lead(1, queue)
    api = operator.api(heir.server.id)
    until(lambda: api.get("queues/{v}/q").get("messages_parked") == 1)
    assert browse(api) == [("ready", None), ("last", None), ("a", True)]
    assert api.post("queues/{v}/q/redrive", {})["moved"] == 1
    wire = heir.wire()
    wire.consume(queue)
    assert [wire.expect(spec.Basic.Deliver).body for _ in range(3)] == [b"ready", b"last", b"a"]
