"""Vhosts, permissions, topic permissions and `user-id`."""

import uuid

import pika
import pytest

from accounts import Logins, broker_with, permission, refused, take, user
from waiting import until

HOME, AWAY, QUORUM = "cases", "cases/away", "cases-quorum"

# What `app` may do with an object is spelt by the start of its name: "c-r.…" gives configure and read.
USERS = {
    "app": ("^c", "^.w", "^..r"),
    "nobody": ("", "", ""),
    "sender": ("", r"^amq\.default$", ""),
    "temporary": (r"^amq\.gen", "", r"^amq\.gen"),
    "picky": (r"^(?!audit\.).*", "orders", r"(?i)^(?=.*\.public\.)logs"),
    "alice": (".*", ".*", ".*"),
}
TOPICS = {"user": "alice", "vhost": HOME, "write": r"^{username}\.", "read": r"^(news|{vhost}\.{username})\."}
DEFINITIONS = {
    "vhosts": [{"name": HOME}, {"name": AWAY}, {"name": QUORUM, "metadata": {"default_queue_type": "quorum"}}],
    "users": [user("root", "administrator"), user("proxy", "impersonator"), *map(user, USERS)],
    "permissions": [
        *(permission(name, HOME, *patterns) for name, patterns in USERS.items()),
        *(permission("root", vhost) for vhost in (HOME, AWAY, QUORUM)),
        permission("proxy", HOME),
        permission("alice", AWAY),
        permission("app", QUORUM, "", "", ""),
    ],
    "topic_permissions": [{**TOPICS, "exchange": name} for name in ("amq.topic", "amq.direct")],
}


@pytest.fixture(scope="module")
def url(shards, tmp_path_factory):
    with broker_with(DEFINITIONS, shards, tmp_path_factory.mktemp("permissions")) as url:
        yield url


@pytest.fixture
def logins(url, case_limit):
    with Logins(url) as logins:
        yield logins


@pytest.fixture
def root(logins):
    return logins.channel("root", HOME)


def unique(start="cwr"):
    return f"{start}.{uuid.uuid4().hex[:12]}"


def queue(channel, start="cwr", bind=None, key="", **arguments):
    name = unique(start)
    channel.queue_declare(name, durable=True, arguments=arguments)
    if bind:
        channel.queue_bind(name, bind, key)
    return name


def exchange(channel, start="cwr", kind="direct"):
    name = unique(start)
    channel.exchange_declare(name, kind)
    return name


def test_vhosts_share_no_names(logins, root):
    away = logins.channel("root", AWAY)
    source = exchange(root)
    name = queue(root, bind=source)
    with refused(404, name, AWAY):
        logins.channel("root", AWAY).queue_declare(name, passive=True)
    with refused(404, source, AWAY):
        logins.channel("root", AWAY).basic_publish(source, "", b"")
    away.exchange_declare(source, "fanout")
    away.queue_declare(name, durable=True, arguments={"x-max-length": 9})
    away.queue_delete(name)
    away.exchange_delete(source)
    root.basic_publish(source, "", b"still here")
    assert take(root, name) == [b"still here"]


def test_vhosts_share_no_messages(logins, root):
    channels = {b"home": root, b"away": logins.channel("root", AWAY)}
    names, key = [unique() for _ in range(8)], unique()
    for channel in channels.values():
        for name in names:
            channel.queue_declare(name, exclusive=True)
            channel.queue_bind(name, "amq.direct", key)
    for body, channel in channels.items():
        channel.basic_publish("amq.direct", key, body)
        for name in names:
            channel.basic_publish("", name, body)
    for body, channel in channels.items():
        assert [take(channel, name) for name in names] == [[body, body]] * len(names)


def test_dead_letters_stay_in_their_vhost(logins, root):
    away = logins.channel("root", AWAY)
    dead = queue(root)
    away.queue_declare(dead, durable=True)
    name = queue(away, **{"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    away.basic_publish("", name, b"dead")
    assert until(lambda: take(away, dead)) == [b"dead"]
    assert take(root, dead) == []


def test_a_vhost_needs_to_exist_and_to_be_granted(logins):
    logins.expect_closed_vhost("app", AWAY, "app", AWAY)
    logins.expect_closed_vhost("root", "/", "root")  # a tag grants nothing
    logins.expect_closed_vhost("root", "no-such-vhost", "no-such-vhost")


def test_permissions_are_per_vhost(logins):
    name = queue(logins.channel("app", HOME))
    with refused(403, "app", name, QUORUM):
        logins.channel("app", QUORUM).queue_declare(name, durable=True)


def test_default_queue_type(logins):
    channel = logins.channel("root", QUORUM)
    name = queue(channel)
    channel.queue_declare(name, durable=True)
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})
    queue(channel, **{"x-queue-type": "classic"})
    with refused(406, "x-queue-type"):
        channel.queue_declare(name, durable=True, arguments={"x-queue-type": "classic"})


@pytest.mark.parametrize("options", [{"exclusive": True}, {"durable": False}, {"durable": True, "auto_delete": True}])
def test_a_queue_that_cannot_be_quorum_is_classic_by_default(logins, options):
    channel, name = logins.channel("root", QUORUM), unique()
    channel.queue_declare(name, **options)
    channel.queue_declare(name, arguments={"x-queue-type": "classic"}, **options)


class Scene:
    """Objects on which `app` has the given rights, and a view of their state.

    `source` routes "old" to `queue` and to `target`, which routes everything to `witness`.
    `new` does not exist. `queue` holds one message.
    """

    def __init__(self, root, rights):
        self.root = root
        self.new = unique(rights["new"])
        self.source = exchange(root, rights["source"])
        self.target = exchange(root, rights["target"], "fanout")
        self.queue = queue(root, rights["queue"], self.source, "old")
        self.witness = queue(root, bind=self.target)
        root.exchange_bind(self.target, self.source, "old")
        root.basic_publish("", self.queue, b"first")

    def check_unchanged(self):
        for key in "old", "new":
            self.root.basic_publish(self.source, key, key.encode())
        assert take(self.root, self.queue) == [b"first", b"old"]
        assert take(self.root, self.witness) == [b"old"]
        for declare in "queue_declare", "exchange_declare":
            with refused(404):
                getattr(self.root.connection.channel(), declare)(self.new, passive=True)


ROLES = "new", "source", "target", "queue"
RIGHTS = "configure", "write", "read"

# name: (the rights that it needs, as "right object", the operation)
OPERATIONS = {
    "exchange.declare": (["configure new"], lambda ch, s: ch.exchange_declare(s.new)),
    "exchange.declare-again": (["configure source"], lambda ch, s: ch.exchange_declare(s.source)),
    "exchange.declare-alternate": (
        ["configure new", "read new", "write target"],
        lambda ch, s: ch.exchange_declare(s.new, arguments={"alternate-exchange": s.target}),
    ),
    "exchange.delete": (["configure source"], lambda ch, s: ch.exchange_delete(s.source)),
    "exchange.delete-missing": (["configure new"], lambda ch, s: ch.exchange_delete(s.new)),
    "exchange.bind": (["read source", "write target"], lambda ch, s: ch.exchange_bind(s.target, s.source, "new")),
    "exchange.unbind": (["read source", "write target"], lambda ch, s: ch.exchange_unbind(s.target, s.source, "old")),
    "queue.declare": (["configure new"], lambda ch, s: ch.queue_declare(s.new, durable=True)),
    "queue.declare-again": (["configure queue"], lambda ch, s: ch.queue_declare(s.queue, durable=True)),
    "queue.declare-dead-letter": (
        ["configure new", "read new", "write target"],
        lambda ch, s: ch.queue_declare(s.new, durable=True, arguments={"x-dead-letter-exchange": s.target}),
    ),
    "queue.delete": (["configure queue"], lambda ch, s: ch.queue_delete(s.queue)),
    "queue.delete-missing": (["configure new"], lambda ch, s: ch.queue_delete(s.new)),
    "queue.bind": (["read source", "write queue"], lambda ch, s: ch.queue_bind(s.queue, s.source, "new")),
    "queue.unbind": (["read source", "write queue"], lambda ch, s: ch.queue_unbind(s.queue, s.source, "old")),
    "queue.purge": (["read queue"], lambda ch, s: ch.queue_purge(s.queue)),
    "basic.publish": (["write source"], lambda ch, s: ch.basic_publish(s.source, "old", b"published")),
    "basic.get": (["read queue"], lambda ch, s: ch.basic_get(s.queue, auto_ack=True)),
    "basic.consume": (["read queue"], lambda ch, s: ch.basic_consume(s.queue, lambda *_: None, auto_ack=True)),
}


def spell(granted):
    return {role: "".join(right[0] if granted(f"{right} {role}") else "-" for right in RIGHTS) for role in ROLES}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_needs_only_its_rights(logins, root, name):
    needs, operation = OPERATIONS[name]
    operation(logins.channel("app", HOME), Scene(root, spell(lambda right: right in needs)))


@pytest.mark.parametrize("name, missing", [(name, need) for name, (needs, _) in OPERATIONS.items() for need in needs])
def test_an_operation_without_one_right_is_refused_and_changes_nothing(logins, root, name, missing):
    scene = Scene(root, spell(lambda right: right != missing))
    right, role = missing.split()
    channel = logins.channel("app", HOME)
    with refused(403, right, "'app'", getattr(scene, role), HOME):
        OPERATIONS[name][1](channel, scene)
    channel.connection.channel()  # only the channel was closed
    scene.check_unchanged()


@pytest.mark.shardmq_only("RabbitMQ asks for this from 4.2.7")
@pytest.mark.parametrize("make, declare", [(queue, "queue_declare"), (exchange, "exchange_declare")])
def test_a_passive_declare_needs_any_one_right(logins, root, make, declare):
    for rights in "c--", "-w-", "--r":
        getattr(logins.channel("app", HOME), declare)(make(root, rights), passive=True)
    for name in make(root, "---"), unique("---"):
        with refused(403, "configure", "'app'", name):
            getattr(logins.channel("app", HOME), declare)(name, passive=True)


@pytest.mark.parametrize(
    "operation",
    [
        lambda ch, name: ch.basic_get(name),
        lambda ch, name: ch.basic_consume(name, lambda *_: None),
        lambda ch, name: ch.queue_purge(name),
        lambda ch, name: ch.queue_bind(name, "amq.direct"),
        lambda ch, name: ch.basic_publish(name, "", b""),
    ],
    ids=["get", "consume", "purge", "bind", "publish"],
)
def test_rights_are_checked_before_existence(logins, operation):
    with refused(403, "nobody"):
        operation(logins.channel("nobody", HOME), unique())


def test_one_allowed_publish_does_not_allow_the_next(logins, root):
    allowed, denied = exchange(root, "-w-"), exchange(root, "c-r")
    channel = logins.channel("app", HOME)
    channel.basic_publish(allowed, "", b"")
    with refused(403, denied):
        channel.basic_publish(denied, "", b"")


def test_a_transaction_does_not_get_round_the_rights(logins, root):
    denied = exchange(root, "c-r")
    name = queue(root, bind=denied)
    channel = logins.channel("app", HOME).connection.channel()
    channel.tx_select()
    with refused(403, denied):
        channel.basic_publish(denied, "", b"")
        channel.tx_commit()
    assert take(root, name) == []


def test_the_default_exchange_is_checked_as_amq_default(logins, root):
    name = queue(root)
    with refused(403, "'app'", "amq.default"):
        logins.channel("app", HOME).basic_publish("", name, b"denied")
    logins.channel("sender", HOME).basic_publish("", name, b"allowed")
    assert take(root, name) == [b"allowed"]


def test_dead_lettering_to_the_default_exchange_needs_amq_default(logins):
    with refused(403, "write", "amq.default"):
        queue(logins.channel("app", HOME), **{"x-dead-letter-exchange": ""})


def test_a_server_named_queue_is_checked_by_its_new_name(logins):
    channel = logins.channel("temporary", HOME)
    channel.queue_declare("", exclusive=True)
    assert take(channel, "") == []  # the empty name stands for the queue last declared
    with refused(403, "configure", "amq.gen"):
        logins.channel("app", HOME).queue_declare("", exclusive=True)


def test_patterns_are_not_anchored(logins, root):
    channel = logins.channel("picky", HOME)
    channel.basic_publish(exchange(root, "all-orders"), "", b"")
    with refused(403):
        channel.basic_publish(exchange(root, "all-Orders"), "", b"")


def test_patterns_can_look_ahead(logins, root):
    channel = logins.channel("picky", HOME)
    queue(channel, "auditor")
    assert take(channel, queue(channel, "LOGS.public")) == []
    with refused(403, "configure", "audit."):
        queue(channel, "audit")
    with refused(403, "read", "logs.private"):
        take(logins.channel("picky", HOME), queue(root, "logs.private"))


def test_topic_write_permission(logins, root):
    name = queue(root, bind="amq.topic", key="*.news")
    channel = logins.channel("alice", HOME)
    channel.basic_publish("amq.topic", "alice.news", b"own")
    with refused(403, "topic", "bob.news", "amq.topic", "'alice'"):
        channel.basic_publish("amq.topic", "bob.news", b"another's")
    assert take(root, name) == [b"own"]


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_topic_write_permission_covers_copies(logins, root, header):
    name = queue(root, bind="amq.topic", key="bob.copy")
    copy = pika.BasicProperties(headers={header: ["bob.copy"]})
    with refused(403, "bob.copy"):
        logins.channel("alice", HOME).basic_publish("amq.topic", "alice.news", b"", copy)
    assert take(root, name) == []


@pytest.mark.parametrize("method", ["queue_bind", "queue_unbind", "exchange_bind", "exchange_unbind"])
def test_topic_read_permission_is_for_binding_keys(logins, root, method):
    destination = queue(root) if method.startswith("queue") else exchange(root)
    operation = getattr(logins.channel("alice", HOME), method)
    operation(destination, "amq.topic", "news.#")
    operation(destination, "amq.topic", f"{HOME}.alice.*")
    with refused(403, "topic", "'#'", "amq.topic", "'alice'"):
        operation(destination, "amq.topic", "#")


def test_topic_permissions_bind_one_user_on_one_topic_exchange(logins, root):
    for name, vhost, target in [
        ("proxy", HOME, "amq.topic"),
        ("alice", AWAY, "amq.topic"),
        ("alice", HOME, exchange(root, kind="topic")),
        ("alice", HOME, "amq.direct"),  # has a topic permission, but is not a topic exchange
    ]:
        channel = logins.channel(name, vhost)
        received = queue(channel, bind=target, key="anything")
        channel.basic_publish(target, "anything", b"free")
        assert take(channel, received) == [b"free"]


@pytest.mark.parametrize("name, claimed", [("alice", "alice"), ("proxy", "alice"), ("proxy", "no-such-user")])
def test_user_id_is_one_s_own_unless_one_is_an_impersonator(logins, root, name, claimed):
    received = queue(root)
    logins.channel(name, HOME).basic_publish("", received, b"", pika.BasicProperties(user_id=claimed))
    assert root.basic_get(received, auto_ack=True)[1].user_id == claimed


@pytest.mark.parametrize("name, claimed", [("alice", "root"), ("root", "alice"), ("alice", "Alice")])
def test_another_s_user_id_is_refused(logins, root, name, claimed):
    received = queue(root)
    with refused(406, "user_id", name, claimed):
        logins.channel(name, HOME).basic_publish("", received, b"", pika.BasicProperties(user_id=claimed))
    assert take(root, received) == []


def test_direct_reply_to_needs_no_read_permission(logins):
    logins.wire("nobody", HOME).consume("amq.rabbitmq.reply-to", no_ack=True)
