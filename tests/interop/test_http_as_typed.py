"""What is typed into a request or a command arrives as it was typed, or is refused by name."""

import base64

import pytest

from manage import Commands
from management import escape, message, pick

PUBLISH = "exchanges/{v}/amq.default/publish"
FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


def test_base64_may_be_wrapped_into_lines_and_lack_its_padding(site):
    site.queue(name="q")
    body = bytes(range(200))
    wrapped = base64.encodebytes(body).decode()  # as the base64 command writes it
    for payload in wrapped, wrapped.replace("\n", "\r\n"), f" {wrapped}\t":
        site.api.post(PUBLISH, {**message("q", payload), "payload_encoding": "base64"})
        assert site.get("q")[2] == body
    if site.server:
        site.api.post(PUBLISH, {**message("q", wrapped.replace("=", "")), "payload_encoding": "base64"})
        assert site.get("q")[2] == body


def test_request_of_rabbitmqs_console_and_a_got_message_can_be_published(site):
    site.queue(name="q")
    headers = {"least": -(2**63), "most": 2**63 - 1, "id": "12345678901234567890"}
    beside = {"vhost": site.vhost, "name": "amq.default", "delivery_mode": "1", "headers": headers, "props": {}}
    site.api.post(PUBLISH, {**message("q", delivery_mode=1, headers=headers, timestamp=2**63), **beside})
    (got,) = site.api.post("queues/{v}/q/get", {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"})
    site.api.post(PUBLISH, got)
    properties = site.get("q")[1]
    assert (properties.headers, properties.timestamp) == (headers, 2**63)


@pytest.mark.shardmq_only("RabbitMQ drops or alters these")
def test_what_would_be_dropped_or_altered_is_refused_by_name(site):
    site.queue(name="q")
    before = site.definitions()
    for route in PUBLISH, "exchanges/{v}/amq.default/explain":
        site.api.refused(400, "POST", route, message("q", contentType="a"), '"contentType"', 'write "content_type"')
        site.api.refused(400, "POST", route, message("q", colour="red"), '"colour"', "header")
    site.api.refused(400, "POST", PUBLISH, {**message("q"), "headers": {"lost": 1}}, '"lost"', "properties.headers")

    tables = [f'{{"id": {value}}}' for value in (2**63, -(2**63) - 1, 10**19 + 1, 10**30, [1, 2**64])]
    for table in [*tables, '{"id": 1, "id": 2}', '{"a": [{"id": 1, "id": 1}]}']:
        for method, route, body in [
            ("POST", PUBLISH, '{"routing_key": "q", "payload": "", "properties": {"headers": TABLE}}'),
            ("POST", "exchanges/{v}/amq.match/explain", '{"headers": TABLE}'),
            ("POST", "bindings/{v}/e/amq.match/q/q", '{"arguments": TABLE}'),
            ("PUT", "queues/{v}/new", '{"arguments": TABLE}'),
            ("PUT", "exchanges/{v}/new", '{"arguments": TABLE}'),
            ("PUT", "policies/{v}/new", '{"pattern": "", "definition": {"ha-params": TABLE}}'),
        ]:
            site.api.refused(400, method, route, body.replace("TABLE", table).encode(), '"id"')
    assert (site.definitions(), site.ready("q")) == (before, 0)

    site.api.post(PUBLISH, message("q", headers={"large": 6.02e23, "whole": 1.0}, contentType=None))
    headers = site.api.get("queues/{v}/q/messages")[0]["properties"]["headers"]
    assert repr(headers) == repr({"large": 6.02e23, "whole": 1.0})


@pytest.mark.shardmq_only("RabbitMQ names no queue")
def test_publish_says_which_queues_took_it(site):
    site.queue(FULL, name="full", bind="amq.fanout")
    error = site.api.refused(
        400, "POST", "exchanges/{v}/amq.fanout/publish", message(""), "Unable to publish", "'full'"
    )
    assert pick(error, "accepted", "refused", "unconfirmed") == ([], ["full"], [])

    site.queue(name="plain", bind="amq.fanout")
    site.queue({**FULL, "x-max-length": 5}, name="roomy", bind="amq.fanout")
    error = site.api.refused(400, "POST", "exchanges/{v}/amq.fanout/publish", message(""), "Taken by 'plain', 'roomy'")
    assert pick(error, "accepted", "refused", "unconfirmed") == (["plain", "roomy"], ["full"], [])
    assert [site.ready(queue) for queue in ("full", "plain", "roomy")] == [0, 1, 1]


@pytest.mark.shardmq_only("RabbitMQ names no queue")
def test_queues_past_the_limit_on_copies_are_told_apart_as_far_as_possible(site):
    def outcome():
        error = site.api.refused(400, "POST", "exchanges/{v}/amq.fanout/publish", message("", "x" * (1 << 20)))
        return [set(error[field]) for field in ("accepted", "refused", "unconfirmed")]

    # Only 63 copies of the message fit into the limit.
    roomy = {site.queue({**FULL, "x-max-length": 1}, name=f"roomy{n}", bind="amq.fanout") for n in range(70)}
    full = {site.queue(FULL, name=f"full{n}", bind="amq.fanout") for n in range(20)}
    site.queue(name="plain", bind="amq.fanout")
    assert outcome() == [roomy | {"plain"}, full, set()]

    accepted, refused, unconfirmed = outcome()
    assert (accepted, len(refused), refused | unconfirmed) == ({"plain"}, 63, roomy | full)
    assert [site.ready(queue) for queue in ("plain", "roomy0", "full0")] == [2, 1, 0]


@pytest.mark.shardmq_only("RabbitMQ reports nothing")
def test_an_import_names_an_integer_that_it_rounds(site):
    queues = [
        {"name": name, "durable": True, "arguments": {name: [value]}}
        for name, value in [("fits", 2**63 - 1), ("id", 10**19 + 1)]
    ]
    (line,) = site.api.post("definitions/{v}", {"queues": queues})["not_honoured"]
    assert '"id" in entry 2 of "queues"' in line and "rounded" in line


@pytest.mark.shardmq_only("the commands are shardmq's")
def test_any_binding_key_can_be_unbound_and_any_name_of_dots_deleted(site):
    def shardmq(*arguments):
        return Commands(site.http_url).run(*arguments, "--vhost", site.vhost, "--yes")

    site.queue(name="..")
    site.exchange("direct", name=".")
    path, padded = "bindings/{v}/e/.../q/....", {"X-Padded-Dots": "true"}
    for key in ".", "..", "...", "~", "%2E", "/", "a+b c", "#" * 255:
        for arguments in {}, {"n": 1}:
            site.ch.queue_bind("..", ".", key, arguments)
        for binding in site.api.get(path, headers=padded):
            padding = ".." if binding["properties_key"] == "..." else ""
            site.api.delete(f"{path}/{escape(binding['properties_key'])}{padding}", headers=padded)
        site.ch.queue_bind("..", ".", key)
        shardmq("bindings", "remove", ".", "..", key)
        assert site.api.get(path, headers=padded) == []
    shardmq("queues", "delete", "..")
    shardmq("exchanges", "delete", ".")
    assert pick(site.definitions(), "queues", "exchanges") == ([], [])


@pytest.mark.shardmq_only("the commands are shardmq's")
def test_commands_show_types_and_refuse_what_they_would_alter(site):
    shardmq, vhost = Commands(site.http_url), ["--vhost", site.vhost]
    shardmq("queues", "declare", "q", *vhost, "--arg", "a=1", "--arg", 'b="1"', "--arg", "c=x ", "--arg", "d=x")
    assert 'a=1 b="1" c="x " d=x' in shardmq("queues", "show", "q", *vhost)
    for command in ["queues", "declare", "new"], ["exchanges", "declare", "new"], ["bindings", "add", "amq.match", "q"]:
        shardmq.fails(*command, *vhost, "--arg", "id=1", "--arg", "id=2", saying=['"id" is given twice'])
        shardmq.fails(*command, *vhost, "--arg", f"id={10**19}", saying=['"id"', "64-bit"], status=2)
    shardmq.fails("policies", "set", "p", "", "expires=1", "expires=2", *vhost, saying=['"expires" is given twice'])
    shardmq.fails("publish", "q", "m", "--url", site.server.url, "-H", "id=1", "-H", "id=2", saying=["given twice"])
