"""A new or shorter time to live applies only to later messages, and a lifted or longer one to all."""

import pytest

from features import LONG_MS, QUORUM, dead_letter_to, each_queue_type
from operating import Operator
from storage import LITTLE_MEMORY, bulky

BRIEF_MS = 50


def let_brief_ttl_pass(broker, milliseconds=BRIEF_MS):
    dead = broker.queue()
    broker.publish("", broker.queue({"x-message-ttl": milliseconds, **dead_letter_to(dead)}), b"")
    broker.get(dead)


@each_queue_type
@pytest.mark.parametrize("before", [None, LONG_MS], ids=["new", "shorter"])
def test_backlog_is_spared_and_later_messages_expire(site, kind, before):
    site.queue(kind, name="q")
    if before:
        site.policy({"message-ttl": before})
    site.publish("", "q", b"backlog")
    site.policy({"message-ttl": BRIEF_MS})
    site.expect("queues/{v}/q", effective_policy_definition={"message-ttl": BRIEF_MS})
    site.publish("", "q", b"later")
    let_brief_ttl_pass(site, 2 * BRIEF_MS)
    assert site.bodies("q") == [b"backlog"]


@pytest.mark.shardmq_only("RabbitMQ fixes a message's expiry when it is enqueued")
@pytest.mark.parametrize("after", [None, LONG_MS], ids=["lifted", "longer"])
def test_lifting_or_lengthening_applies_to_all_and_is_not_undone(site, after):
    site.queue(name="q")
    site.publish("", "q", b"shields the next")
    site.policy({"message-ttl": BRIEF_MS})
    site.publish("", "q", b"saved")
    site.policy({"message-ttl": after} if after else {"max-length": 100})
    assert site.ready("q") == 2
    site.policy({"message-ttl": BRIEF_MS})
    let_brief_ttl_pass(site)
    assert site.bodies("q") == [b"shields the next", b"saved"]


@pytest.mark.shardmq_only("RabbitMQ fixes a message's expiry when it is enqueued")
def test_backlog_keeps_the_ttl_that_it_had(site):
    site.queue({"x-max-priority": 1}, name="q")
    site.policy({"message-ttl": 1000})
    site.publish("", "q", b"low"), site.publish("", "q", b"high", priority=1)
    site.policy({"message-ttl": BRIEF_MS})
    site.until(lambda: site.ready("q") == 0)


def test_backlog_stays_spared_through_restarts(new_site, ending):
    site = new_site()
    queues = site.queue(name="q1"), site.queue(QUORUM, name="q2")
    site.store(queues, [b"backlog"])
    site.policy({"message-ttl": BRIEF_MS}, pattern="^q")
    site.restart(ending, shards=2)
    site.store(queues, [b"later"])
    site.restart(ending, shards=4)
    let_brief_ttl_pass(site)
    assert [site.bodies(queue) for queue in queues] == [[b"backlog"]] * 2


def test_repair_that_loses_the_history_spares_the_backlog_and_keeps_a_declared_ttl(new_site):
    site, declared_ms = new_site(*LITTLE_MEMORY), 3000
    site.store([site.queue(name="q")], bulky(100))
    site.store([site.queue({"x-message-ttl": declared_ms}, name="declared")], [b"x" * (32 << 10)] * 100)
    site.policy({"message-ttl": BRIEF_MS})
    site.end()
    for path in site.folder.files("journal/*"):
        path.unlink()
    segments = b"".join(path.read_bytes() for path in site.folder.files("segments/*"))
    intact = [body for body in bulky(100) if body in segments]
    assert intact and site.folder.check("--repair")[0] == 0
    site.start()
    site.until(lambda: site.ready("declared") == 0)
    site.expect_bodies("q", intact)


def test_backlog_stays_spared_through_a_failover(cluster):
    operator, broker = Operator(cluster), cluster.broker(3)
    queue = operator.declare(1, "q", QUORUM)
    broker.store([queue], [b"backlog"])
    operator.api(2).put("policies/{v}/p", {"pattern": "^q$", "definition": {"message-ttl": BRIEF_MS}})
    broker.store([queue], [b"later"])
    cluster.kill(1, 2)
    cluster.start(2)
    let_brief_ttl_pass(broker)
    assert broker.bodies(queue) == [b"backlog"]
