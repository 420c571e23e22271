"""Definitions that come in a form, from an old release of RabbitMQ, from the API's lists, or from an editor."""

import base64
import hashlib
import json

import pytest

from management import names
from test_http_definitions import binding, exchange, queue, within

reports = pytest.mark.shardmq_only("RabbitMQ does not say what it has passed over")


def upload(site, path, **files):
    return site.api.session.post(f"{site.api.url}/api/{path}", files=files, timeout=30)


def test_definitions_can_be_uploaded_as_a_form(site):
    for name, path in ("all", "definitions"), ("one", f"definitions/{site.vhost}"):
        file = "definitions.json", json.dumps(within(site, queues=[queue(name)]))
        assert upload(site, path, note=(None, "not the file"), file=file).status_code == 204
        assert site.ready(name) == 0


@reports
def test_a_form_without_one_whole_file_is_refused(site):
    content = json.dumps(within(site, queues=[queue("q")]))
    answer = upload(site, "definitions", other=("definitions.json", content))
    assert answer.status_code == 400 and "no field 'file'" in answer.text
    part = f'--cut\r\nContent-Disposition: form-data; name="file"\r\n\r\n{content}\r\n'
    for form, boundary, words in [
        (part, "; boundary=cut", "cannot read the form"),
        (f"{part}--cut--\r\n", "", "cannot read the form"),
        (f"{part}{part}--cut--\r\n", "; boundary=cut", "twice"),
    ]:
        headers = {"Content-Type": f"multipart/form-data{boundary}"}
        site.api.refused(400, "POST", "definitions", form.encode(), words, headers=headers)
    assert site.api.get("queues/{v}") == []


def test_an_export_from_before_3_6_has_md5_hashes_without_saying_so(site):
    name, salt = site.user(), b"salt"
    salted = base64.b64encode(salt + hashlib.md5(salt + b"walnut").digest()).decode()
    users = [{"name": name, "password_hash": salted, "tags": ""}]
    assert site.api.status("POST", "definitions", {"rabbit_version": "3.4.2", "users": users}) == 204
    site.wire_as(name, "walnut")


@reports
def test_a_placeholder_for_a_hash_gives_a_user_without_a_password(site):
    name = site.user("management")
    entry = {"name": name, "password_hash": "changeme", "tags": "management"}
    site.api.refused(400, "PUT", f"users/{name}", entry, "wrong length")
    [left_out] = site.api.post("definitions", {"users": [entry], **within(site, queues=[queue("q")])})["not_honoured"]
    assert name in left_out and "changeme" not in left_out
    assert site.ready("q") == 0
    for login in name, (name, "changeme"), (name, ""):
        assert site.api_for(login).status("GET", "whoami") == 401


@reports
def test_the_default_exchange_and_reserved_names_are_passed_over(site):
    implicit = within(site, exchanges=[exchange("", "direct")], bindings=[{**binding("", "q"), "routing_key": "q"}])
    assert site.api.status("POST", "definitions", {**implicit, **within(site, queues=[queue("q")])}) == 204
    reserved = within(
        site,
        exchanges=[exchange("amq.leftover", "direct"), exchange("amq.direct", "topic"), exchange("depot", "direct")],
        queues=[queue("amq.mine"), queue("amq.gen-kept")],
        bindings=[binding("amq.leftover", "q"), binding("depot", "amq.mine"), binding("", "q")],
    )
    assert len(site.api.post("definitions", reserved)["not_honoured"]) == 6
    assert names(site.api.get("queues/{v}")) == ["amq.gen-kept", "q"]
    assert site.api.status("GET", "exchanges/{v}/amq.leftover") == 404
    assert [site.api.get(f"exchanges/{{v}}/{name}")["type"] for name in ("amq.direct", "depot")] == ["direct"] * 2


@pytest.mark.parametrize("default", ["classic", "quorum"])
def test_the_queue_type_undefined_means_the_default_type(site, default):
    site.api.put("vhosts/{v}", {"default_queue_type": default})
    undefined = queue("imported", x_queue_type="undefined")
    assert site.api.status("POST", "definitions", within(site, queues=[{**undefined, "type": "undefined"}])) == 204
    site.api.put("queues/{v}/put", {"durable": True, "arguments": undefined["arguments"]})
    site.queue(undefined["arguments"], name="declared")
    assert [it["type"] for it in site.api.get("queues/{v}")] == [default] * 3


@reports
def test_a_refusal_names_the_cause_and_not_its_consequences(site):
    site.api.refused(400, "POST", "definitions", b" \n", "it is empty")
    lists = within(site, queues=[queue("q", x_message_ttl=60000.0)], bindings=[binding("amq.fanout", "q")])
    [problem] = site.api.refused(400, "POST", "definitions", lists)["problems"]
    assert "x-message-ttl" in problem and "'60000.0'" in problem
