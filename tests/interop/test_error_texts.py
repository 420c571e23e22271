"""Refusals are sentences in the API, the console and the commands, and keep the codes that clients match on."""

import pytest
from playwright.sync_api import expect

from accounts import password_of
from browser import Console, chromium
from manage import Commands, stand_in
from management import EVERYTHING, TAKE, message

PUBLISH = "exchanges/{v}/amq.default/publish"
POLICY = {"pattern": "^q$", "definition": {"max-length": 1}}

own_words = pytest.mark.shardmq_only("RabbitMQ has other words")


@own_words
def test_wrong_value_is_described_in_words_of_json(site):
    site.queue(name="q")
    byte = "a whole number from 0 to 255"
    cases = [
        ("POST", PUBLISH, message("q", priority=256), f"the field 'properties.priority' must be {byte}, not 256"),
        ("POST", PUBLISH, message("q", delivery_mode="2x"), f"'properties.delivery_mode' must be {byte}, not text"),
        ("POST", PUBLISH, message("q", timestamp=1.5), "'properties.timestamp' must be a whole number from 0 to"),
        ("POST", PUBLISH, message("q", message_id=[7]), "'properties.message_id' must be text, not a list"),
        ("POST", PUBLISH, {**message("q"), "properties": [1]}, "'properties' must be an object, not a list"),
        ("POST", PUBLISH, {"routing_key": "q"}, "the field 'payload' is missing"),
        ("POST", "queues/{v}/q/get", {**TAKE, "ackmode": "maybe"}, "'ackmode' must be one of 'ack_requeue_"),
        ("POST", "queues/{v}/q/get", {**TAKE, "encoding": 1}, "'base64', not 1"),
        ("POST", "users/bulk-delete", {"users": "a"}, "the field 'users' must be a list, not text"),
        ("POST", "users/bulk-delete", {"users": [None]}, "the field 'users[0]' must be text, not null"),
        ("PUT", "queues/{v}/new", {"durable": "perhaps"}, "'durable' is not valid: it must be true or false"),
        ("PUT", "users/{v}", {"password": "p", "tags": 7}, "'tags' is not valid: it must be text or a list of texts"),
        ("PUT", "vhost-limits/{v}/max-queues", {"value": "many"}, "must be a whole number"),
        ("PUT", "queues/{v}/%FF", {}, "a name in the path is not valid UTF-8"),
        ("GET", "queues?shard=-1", None, "the parameter 'shard' must be a whole number from 0 to"),
        ("GET", "queues/{v}/q/messages?parked=1", None, "the parameter 'parked' must be true or false, not '1'"),
        ("GET", "queues/{v}/q/messages?encoding=hex", None, "'base64', not 'hex'"),
        ("POST", "definitions", {"queues": [{"vhost": site.vhost}]}, "the field 'name' is missing"),
        ("POST", "definitions", [], "not a JSON object"),
    ]
    texts = [(site.api.send(method, path, body), words) for method, path, body, words in cases]
    assert [(it.status_code, it.text) for it, words in texts if it.status_code != 400 or words not in it.text] == []


@own_words
def test_refused_login_says_why_and_keeps_its_codes(site):
    viewer = site.user("management")
    refusals = [
        site.api_for(None).refused(401, "GET", "whoami", None, "needs a user name and password"),
        site.api_for((viewer, "wrong")).refused(401, "GET", "whoami", None, "the user name or password is wrong"),
        site.api_for(None).refused(401, "GET", "whoami", None, "log in again", headers={"Authorization": "Bearer x"}),
        site.api_for(viewer).refused(401, "GET", "nodes", None, f"'{viewer}' lacks the tag 'monitoring'"),
    ]
    assert [refusal["error"] for refusal in refusals] == ["not_authorized"] * 3 + ["not_authorised"]
    assert site.api_for(("absent", "wrong")).refused(401, "GET", "whoami") == refusals[1]
    site.api.refused(401, "GET", "whoami", None, "only from loopback", headers={"X-Forwarded-For": "192.0.2.1"})


def test_reasons_that_clients_match_on_are_kept(site):
    assert site.api.refused(404, "GET", "queues/{v}/absent") == {"error": "Object Not Found", "reason": "Not Found"}
    assert site.api.refused(400, "PUT", "permissions/{v}/absent", EVERYTHING)["reason"] == "vhost_or_user_not_found"
    site.api.refused(400, "PUT", "policies/{v}/p", {**POLICY, "definition": {"odd": 1}}, "not recognised")
    changes = {"definition": {"odd": 1}}, {"definition": {}}, {"definition": {"max-length": "x"}}, {"pattern": "("}
    bad = [(f"{kind}/{{v}}/p", POLICY | change) for kind in ("policies", "operator-policies") for change in changes]
    bad += [
        ("policies/{v}/p", {**POLICY, "priority": "high"}),
        ("parameters/operator_policy/{v}/p", {"value": {**POLICY, "pattern": "("}}),
        ("parameters/vhost-limits/{v}/limits", {"value": {"odd": 1}}),
        ("vhost-limits/{v}/odd", {"value": 1}),
        ("parameters/odd/{v}/p", {"value": {}}),
    ]
    reasons = [site.api.refused(400, "PUT", path, body)["reason"] for path, body in bad]
    assert [reason for reason in reasons if not reason.startswith("Validation failed")] == []
    assert [reason for reason in reasons if reason.count("Validation failed") > 1] == []


@pytest.mark.parametrize(
    "status, reason, words",
    [(401, "Not_Authorized", "password is wrong"), (400, "vhost_or_user_not_found", "the user does not exist")],
)
def test_commands_put_codes_into_words(status, reason, words):
    with stand_in(lambda *_: (status, {"error": "refused", "reason": reason})) as (url, _):
        Commands(url).fails("status", saying=[words])


@own_words
def test_console_shows_sentences(site):
    user = site.user()
    with chromium() as browser:
        console = Console(browser.new_context())
        console.open(site.http_url)
        console.try_login("guest", "wrong")
        expect(console.main.get_by_role("alert")).to_have_text("the user name or password is wrong")
        console.try_login(user, password_of(user))
        expect(console.main.get_by_role("alert")).to_contain_text("lacks the tag 'management'")
        console.log_in()
        console.follow("Users", user)
        console.press("Delete")
        site.api.delete(f"users/{user}")
        console.submit()
        expect(console.dialog.get_by_role("alert")).to_have_text("This does not exist, or no longer does.")
        assert console.faults == []
