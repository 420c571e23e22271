"""The console's forms send what was typed, once, and say beforehand what a change affects."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from management import EVERYTHING, pick
from operating import QUORUM, Operator

pytestmark = [pytest.mark.time_limit(90), pytest.mark.shardmq_only("the console is shardmq's")]

FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


@pytest.fixture
def console(console, site):
    if console.url != site.http_url:
        console.open(site.http_url)
        console.log_in()
    return console


def visit(console, page, **query):
    console.page.goto(f"{console.url}/#/{page}?{urlencode(query)}")
    console.expect_page(query.get("name", page.capitalize()))


def alert(console):
    return console.dialog.get_by_role("alert").last


def test_values_keep_the_type_that_the_editor_shows(console, site):
    visit(console, "queues", vhost=site.vhost)
    console.press("Declare queue")
    for name, typed, chosen, shown in [
        ("x-dead-letter-exchange", '""', None, "text"),
        ("x-dead-letter-routing-key", '"42"', None, "text"),
        ("number", "1", None, "number"),
        ("quoted", '"1"', None, "text"),
        ("chosen", "1", "text", "text"),
        ("spaced", "1 ", None, "text"),
        ("float", "1.0", None, "number"),
        ("list", '[true, "a"]', None, "list"),
    ]:
        console.add_pair("argument", name, typed, chosen)
        expect(console.dialog.get_by_label("Type of argument").last).to_have_value(shown)
    expect(console.dialog).to_contain_text('The text is "1 ".')
    console.add_pair("argument", "x-max-length", '"5"')
    console.submit({"Name": "q"})
    expect(alert(console)).to_contain_text('The argument "x-max-length" has the type number')
    console.finish({"Value of argument": "5"})

    lines = console.card("Settings").get_by_role("listitem")
    for line in "number: 1", 'quoted: "1"', 'chosen: "1"', 'spaced: "1 "', "float: 1.0", 'x-dead-letter-exchange: ""':
        expect(lines.filter(has_text=re.compile(f"^{re.escape(line)}$"))).to_have_count(1)
    assert repr(pick(site.api.get("queues/{v}/q")["arguments"], "float", "list")) == repr((1.0, [True, "a"]))
    site.queue(name="42")
    site.publish("", "q", b"m")
    site.ch.basic_reject(site.get("q", auto_ack=False)[0].delivery_tag, requeue=False)
    site.until(lambda: site.ready("42") == 1)


def test_editing_a_policy_keeps_its_values(console, site):
    definition = {
        "dead-letter-exchange": "",
        "dead-letter-routing-key": '"quoted"',
        "dedup-header": "two\nlines ",
        "federation-upstream": "7",
        "ha-params": ["1", 1, 1.0],
        "max-length": 2**62 + 1,
    }
    site.policy(definition, "typed")
    visit(console, "policies")
    console.do("Edit", {"Priority": "3"}, console.row(site.vhost))
    saved = site.api.get("policies/{v}/typed")
    assert (saved["priority"], repr(saved["definition"])) == (3, repr(definition))


def test_a_message_is_sent_as_typed_or_refused_by_name(console, site):
    site.queue(name="q")
    visit(console, "queue", vhost=site.vhost, name="q")
    console.press("Publish")
    console.add_pair("property", "contentType", "text/plain")
    console.submit()
    expect(alert(console)).to_contain_text('"contentType" is not a property of a message: write "content_type"')
    console.fill({"Name of property": "content_type"})
    console.add_pair("header", "id", "12345678901234567890")
    console.submit()
    expect(alert(console)).to_contain_text('"id", 12345678901234567890, does not fit')
    console.fill({"Type of header": "text"})
    console.add_pair("header", "id", '{"a": 1, "a": 2}')
    console.submit()
    expect(alert(console)).to_contain_text('The header "id" is given twice.')
    console.submit({"Name of header": "table"})
    expect(alert(console)).to_contain_text('The header "table" has a table with one name twice.')
    assert site.ready("q") == 0

    console.submit({"Value of header": '{"a": 1}'})
    expect(console.dialog.get_by_role("status")).to_have_text("Published.")
    _, properties, _ = site.get("q")
    assert properties.content_type == "text/plain"
    assert properties.headers == {"id": "12345678901234567890", "table": {"a": 1}}


def test_a_double_click_or_a_held_key_acts_once(console, site):
    site.queue(name="q", bind="amq.fanout")
    visit(console, "exchange", vhost=site.vhost, name="amq.fanout")
    console.main.get_by_role("button", name="Publish").dblclick()
    expect(console.dialog).to_have_count(1)
    published = console.dialog.get_by_role("status")
    console.submit()
    expect(published).to_have_text("Published.")
    # The broker has answered before the second click, as it does when it is near.
    console.dialog.locator("[type=submit]").dispatch_event("click", {"detail": 2})
    expect(published).to_have_text("Published.")

    console.dialog.get_by_label("Routing key").focus()
    with console.page.expect_response("**/publish"):
        console.page.keyboard.down("Enter")
    expect(published).to_have_text("Published.")
    console.page.keyboard.down("Enter")
    console.page.keyboard.up("Enter")
    expect(published).to_have_text("Published.")
    assert site.ready("q") == 2


def test_setting_permissions_starts_from_the_present_patterns(console, site):
    user = site.user(permissions={"configure": "", "write": "^w", "read": "^r"})
    topics = f"topic-permissions/{{v}}/{user}"
    site.api.put(topics, {"exchange": "amq.topic", "write": "^tw", "read": "^tr"})
    visit(console, "user", name=user)
    console.do("Set", {"Read": "^new", "Vhost": site.vhost}, console.card("Permissions"))
    assert pick(site.api.get(f"permissions/{{v}}/{user}"), *EVERYTHING) == ("", "^w", "^new")

    console.press("Set", console.card("Topic permissions"))
    console.fill({"Vhost": site.vhost, "Exchange": "amq.topic"})
    expect(console.dialog.get_by_label("Read")).to_have_value("^tr")
    console.finish({"Write": "^new"})
    assert [pick(each, "write", "read") for each in site.api.get(topics)] == [("^new", "^tr")]


def test_deleting_an_exchange_says_what_depends_on_it(console, site):
    site.queue(name="bound", bind=site.exchange("fanout", name="x"))
    site.queue({"x-dead-letter-exchange": "x"}, name="work")
    visit(console, "exchange", vhost=site.vhost, name="x")
    console.press("Delete")
    expect(console.dialog).to_contain_text("x will be deleted with 1 binding.")
    expect(console.dialog).to_contain_text("The dead letters of 1 queue will have nowhere to go")
    expect(console.dialog.get_by_role("listitem")).to_have_text(["bound", "work"])
    console.finish()
    assert site.api.status("GET", "exchanges/{v}/x") == 404


def test_explain_gives_reasons_and_agrees_with_a_publish(console, site):
    site.exchange("topic", name="events", arguments={"alternate-exchange": "gone"})
    site.ch.exchange_bind(site.exchange("x-local-random", name="dice", internal=True), "events", "order.eu.*")
    for queue in "ab":
        site.api.post(f"bindings/{{v}}/e/dice/q/{site.queue(name=queue)}", {})
    visit(console, "exchange", vhost=site.vhost, name="events")
    console.press("Explain a route")
    console.submit({"Routing key": "order.us.paid"})
    expect(console.dialog.get_by_text('Word 2 of the routing key is "us", not "eu".')).to_be_visible()
    expect(console.dialog).to_contain_text("Its alternate exchange gone does not exist.")
    console.submit({"Routing key": "order.eu.paid"})
    expect(console.dialog.get_by_role("status")).to_have_text("Reaches one of 2 queues, at random:ab")

    visit(console, "exchange", vhost=site.vhost, name="dice")
    console.press("Explain a route")
    console.submit()
    expect(alert(console)).to_contain_text("A publish is refused: cannot publish to internal exchange 'dice'")

    visit(console, "exchange", vhost=site.vhost, name="events")
    site.api.put("permissions/{v}/guest", {"configure": ".*", "write": "", "read": ".*"})
    console.press("Explain a route")
    console.submit({"Routing key": "order.eu.paid"})
    expect(alert(console)).to_contain_text("You may not publish it: write access to exchange 'events'")


def test_names_and_keys_of_dots_reach_their_own_objects(console, site):
    site.fill([site.queue(name=name) for name in (".", "...", "contents")], 1)
    site.exchange("direct", name="..")
    keys = [".", "..", "...", "~", "#" * 255]
    for key in keys:
        site.ch.queue_bind(".", "..", key)
    visit(console, "exchange", vhost=site.vhost, name="..")
    unbind = console.main.get_by_role("button", name="Unbind")
    for left in range(len(keys), 0, -1):
        expect(unbind).to_have_count(left)
        unbind.first.click()
        console.finish()
    expect(unbind).to_have_count(0)
    console.do("Delete")
    console.expect_page("Exchanges")

    visit(console, "queue", vhost=site.vhost, name=".")
    console.do("Purge")  # a browser would make this `DELETE /api/queues/V/contents`
    assert [site.ready(name) for name in (".", "...", "contents")] == [0, 1, 1]
    assert site.definitions()["exchanges"] == []


def test_previews_and_a_partial_publish_through_a_cluster(tab, cluster):
    operator, broker, console = Operator(cluster), cluster.broker(1), tab
    for node, name, arguments in (1, "jobs.a", QUORUM), (3, "jobs.b", {}), (3, "jobs.vip", {}), (3, "full", FULL):
        operator.declare(node, name, arguments)
    broker.fill(["jobs.a", "jobs.b", "jobs.vip"], 10)
    for queue in "jobs.vip", "full":
        broker.ch.queue_bind(queue, "amq.fanout")
    operator.api(1).put("policies/%2F/vip", {"pattern": "vip", "priority": 5, "definition": {"max-length": 99}})
    console.faults.clear()
    console.open(cluster[2].http_url)
    console.log_in()

    console.follow("Policies")
    console.press("Add policy")
    # JavaScript has no such syntax for a flag.
    console.fill({"Name": "cap", "Pattern": "(?i)^JOBS", "Name of setting": "max-length", "Value of setting": "3"})
    preview = console.dialog.get_by_role("region", name="Preview")
    expect(preview).to_contain_text("This removes 14 messages at once.")
    listed = ["jobs.a", "jobs.b", "jobs.vip has the policy vip", "jobs.a: 7 dropped", "jobs.b: 7 dropped"]
    expect(preview.get_by_role("listitem")).to_have_text(listed)
    console.submit()
    expect(alert(console)).to_contain_text("Nothing is saved yet")
    assert broker.ready("jobs.b") == 10
    console.finish()
    broker.until(lambda: [broker.ready(queue) for queue in ("jobs.a", "jobs.b", "jobs.vip")] == [3, 3, 10])
    console.press("Delete", console.row("max-length: 99"))
    expect(alert(console)).to_contain_text("This removes 7 messages at once.")

    visit(console, "exchange", name="amq.fanout")
    console.press("Publish")
    console.submit()
    expect(alert(console)).to_contain_text("Taken by 'jobs.vip'. Refused for lack of room by 'full'.")

    broker.get("jobs.vip", auto_ack=False)
    visit(console, "queue", name="jobs.vip")
    console.press("Purge")
    expect(console.dialog).to_contain_text("This removes 10 messages from jobs.vip for good. It leaves 1 unacked")
    console.finish()
    console.expect_depth(ready=0, unacked=1)
    assert console.faults == []
