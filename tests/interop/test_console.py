"""The web console in a real browser, checked against what an AMQP client sees."""

import json
import re
from pathlib import Path

import pika
import pytest
from playwright.sync_api import expect

from accounts import Logins, definitions_flags, password_of, permission, user
from browser import other_site
from client import Broker, numbered
from features import QUORUM, reject
from management import Api

pytestmark = pytest.mark.time_limit(90)

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
HOSTILE = f"a/../b.%2F%#?&+\"'\\ {MARKUP}🐇"
ACCOUNTS = {
    "vhosts": [{"name": "/"}],
    "users": [user("guest", "administrator"), user("viewer", "management"), user("watcher", "monitoring")],
    "permissions": [permission("guest", "/"), permission("viewer", "/", configure="")],
}


@pytest.fixture
def flags():
    return []


@pytest.fixture
def broker(new_server, tmp_path, flags):
    server = new_server(shards=2, flags=[*definitions_flags(tmp_path, ACCOUNTS), *flags]).start()
    instance = Broker(server.url, server)
    yield instance
    instance.disconnect()


@pytest.fixture
def console(console, broker):
    console.open(broker.server.http_url)
    console.log_in()
    return console


def test_declare_publish_watch_browse_purge_and_delete(console, broker):
    console.follow("Queues")
    console.press("Declare queue")
    console.add_pair("argument", "x-mesage-ttl", "5")
    console.finish({"Name": "orders"})
    expect(console.main.get_by_role("alert")).to_contain_text("x-message-ttl")
    console.expect_depth(ready=0, unacked=0)

    console.press("Publish")
    console.add_pair("header", MARKUP, str(2**62 + 1))
    console.add_pair("property", "message_id", "42")
    for ready in 1, 2:
        console.submit({"Body": MARKUP})
        expect(console.dialog.get_by_role("status")).to_have_text("Published.")
        console.expect_depth(ready, unacked=0)
    console.page.keyboard.press("Escape")

    _, properties, body = broker.get("orders", auto_ack=False)
    assert (body.decode(), properties.headers, properties.message_id) == (MARKUP, {MARKUP: 2**62 + 1}, "42")
    console.expect_depth(ready=1, unacked=1)

    console.press("Browse")
    messages = console.card("Messages")
    messages.locator("summary").click()
    expect(messages.locator("pre")).to_have_text(MARKUP)
    expect(messages).to_contain_text(f"{MARKUP}: {2**62 + 1}")
    expect(messages.locator("img, b")).to_have_count(0)

    console.press("Purge")
    console.page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(console.dialog).to_have_count(0)
    assert broker.ready("orders") == 1
    console.do("Purge")
    console.expect_depth(ready=0, unacked=1)
    expect(messages).to_contain_text("No message is ready.")

    console.do("Delete")
    expect(console.main).to_contain_text("No queues yet.")


def test_browse_in_pages_then_move_and_redrive(console, broker):
    dead, parked = broker.queue(), broker.queue()
    work = broker.queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    broker.fill([work], 12)
    tags = [broker.get(work, auto_ack=False)[0].delivery_tag for _ in range(12)]
    broker.ch.basic_nack(tags[-1], multiple=True, requeue=False)
    broker.until(lambda: broker.ready(dead) == 12)
    broker.publish("", dead, b"\xff\xfe")

    console.follow("Queues", dead)
    console.press("Browse")
    previews = console.card("Messages").locator("summary code")
    expect(previews).to_have_text([str(n) for n in range(10)])
    console.press("Next", console.card("Messages"))
    expect(previews).to_have_text(["10", "11", "//4="])
    expect(console.card("Messages")).to_contain_text("11–13 of 13")

    console.do("Move", {"To queue": parked, "How many": "2"})
    console.press("Redrive")
    console.submit()
    expect(console.dialog.get_by_role("alert")).to_contain_text("Moved 10 messages. 1 stayed in place")
    assert broker.bodies(parked) == numbered(2)
    assert broker.bodies(work) == numbered(12)[2:]
    assert broker.bodies(dead) == [b"\xff\xfe"]


def test_parked_messages_are_shown_named_before_a_deletion_and_redriven(console, broker):
    queue = broker.queue(QUORUM)
    broker.publish("", queue, b"poison")
    for _ in range(21):
        reject(broker, queue, requeue=True)
    console.follow("Queues", queue)
    expect(console.main.locator(".tiles dt:text-is('Parked') + dd")).to_have_text("1")
    console.press("Browse")
    expect(console.card("Messages").locator("summary")).to_contain_text(re.compile("poison.*parked"))
    for button in "Purge", "Delete":
        console.press(button)
        expect(console.dialog).to_contain_text("1 parked message")
        console.press("Cancel", console.dialog)
    console.do("Redrive")
    assert broker.bodies(queue) == [b"poison"]


def test_delayed_messages_groups_and_duplicates_are_shown_and_one_is_delivered_or_cancelled(console, broker):
    queue = broker.queue({"x-group-by": "header:g", "x-dedup-window": 3_600_000})
    for hours in 3, 1, 2:
        broker.publish("", queue, b"in %d h" % hours, headers={"x-deliver-after": hours * 3_600_000})
    for key in "1233":
        broker.publish("", queue, b"m", headers={"g": MARKUP}, message_id=key)
    assert [bool(broker.ch.basic_get(queue)[0]) for _ in range(2)] == [True, False]
    console.follow("Queues", queue)
    for label, value in {"Delayed": "3", "Blocked": "2", "Total": "6", "Duplicates dropped": "1"}.items():
        expect(console.main.locator(f"dt:text-is('{label}') + dd")).to_have_text(value)
    expect(console.card("Status")).to_contain_text("Next due")
    expect(console.card("Largest blocked groups").get_by_role("cell")).to_have_text([MARKUP, "2"])
    for button in "Purge", "Delete":
        console.press(button)
        expect(console.dialog).to_contain_text("3 delayed messages")
        console.press("Cancel", console.dialog)

    console.press("Browse delayed")
    delayed = console.card("Delayed messages")
    for button, left in ("Deliver now", ["in 1 h", "in 2 h", "in 3 h"]), ("Cancel message", ["in 2 h", "in 3 h"]):
        expect(delayed.locator("summary code")).to_have_text(left)
        delayed.locator("summary").first.click()
        console.do(button, within=delayed)
    expect(delayed.locator("summary")).to_have_text([re.compile("in 3 h.*due ")])
    assert broker.bodies(queue) == [b"in 1 h"]


def test_a_delayed_exchange_shows_its_messages_and_delivers_one(console, broker):
    exchange = broker.exchange("x-delayed-message", durable=True, arguments={"x-delayed-type": "fanout"})
    queue = broker.queue(bind=exchange)
    broker.publish(exchange, "", b"held", headers={"x-delay": 3_600_000})
    console.follow("Vhosts")
    console.press("Delete")
    expect(console.dialog).to_contain_text("1 delayed message")
    console.press("Cancel", console.dialog)
    console.follow("Exchanges")
    expect(console.row(exchange).get_by_role("cell").last).to_have_text("1")
    console.follow("Exchanges", exchange)
    console.press("Browse delayed")
    delayed = console.card("Delayed messages")
    delayed.locator("summary").click()
    console.do("Deliver now", within=delayed)
    expect(delayed).to_contain_text("No message is delayed.")
    assert broker.get(queue)[2] == b"held"


def test_bind_explain_and_unbind(console, broker):
    paid, unrouted = broker.queue(), broker.queue(bind="amq.fanout")
    console.follow("Exchanges")
    console.press("Declare exchange")
    console.add_pair("argument", "alternate-exchange", "amq.fanout")
    console.finish({"Name": "events", "Type": "topic"})
    console.do("Bind", {"Name": paid, "Routing key": "#.paid"}, console.card("Bindings from this exchange"))

    console.press("Explain a route")
    console.submit({"Routing key": "order.paid"})
    expect(console.dialog.get_by_role("status").get_by_role("link")).to_have_text([paid])
    console.submit({"Routing key": "order.lost"})
    expect(console.dialog.get_by_role("status").get_by_role("link")).to_have_text([unrouted])
    expect(console.dialog).to_contain_text("Its alternate exchange amq.fanout takes over.")
    console.press("Close", console.dialog)

    broker.publish("events", "order.paid", b"bound")
    console.do("Unbind")
    broker.publish("events", "order.paid", b"unbound")
    assert (broker.bodies(paid), broker.bodies(unrouted)) == ([b"bound"], [b"unbound"])


def test_hostile_names_work_and_stay_text_on_every_page(console, broker):
    def check(*texts):
        for text in texts or [HOSTILE]:
            expect(console.main).to_contain_text(text)
        expect(console.main.locator("img, b:text('bold')")).to_have_count(0)

    console.follow("Vhosts")
    console.do("Add vhost", {"Name": HOSTILE, "Description": f"about {MARKUP}"})
    check(HOSTILE, f"about {MARKUP}")
    console.follow("Users")
    console.do("Add user", {"Name": HOSTILE, "Password": password_of(HOSTILE)})
    console.do("Set", {"Vhost": HOSTILE}, console.card("Permissions"))
    console.do("Edit", {"management": True}, console.card("Account"))  # keeps the password
    check("management")
    console.follow("Policies")
    console.do(
        "Add policy",
        {
            "Name": HOSTILE,
            "Vhost": HOSTILE,
            "Pattern": "bold",
            "Name of setting": "max-length",
            "Value of setting": "7",
        },
    )
    check()

    with Logins(broker.server.url) as logins:
        params = logins.params(HOSTILE, HOSTILE)
        params.client_properties = {"connection_name": f"client {MARKUP}"}
        connection = pika.BlockingConnection(params)
        channel = connection.channel()
        channel.exchange_declare(HOSTILE, "direct")
        channel.queue_declare(HOSTILE, durable=True, arguments={MARKUP: MARKUP})
        channel.queue_bind(HOSTILE, HOSTILE, HOSTILE)
        channel.basic_consume(HOSTILE, print, consumer_tag=f"tag {MARKUP}")
        channel.basic_publish(HOSTILE, HOSTILE, b"")

        for page in "Overview", "Channels", "Users":
            console.follow(page)
            check()
        console.follow("Queues", HOSTILE)
        check(f"tag {MARKUP}", f'{MARKUP}: "{MARKUP}"', "max-length: 7")
        console.follow("Exchanges", HOSTILE)
        console.do("Unbind")
        expect(console.card("Bindings from this exchange")).to_contain_text("No bindings.")
        console.do("Delete")
        console.expect_page("Exchanges")

        console.follow("Connections")
        console.row(f"client {MARKUP}").get_by_role("link").click()
        check(HOSTILE, f'connection_name: "client {MARKUP}"')
        console.do("Close connection")
        console.expect_page("Connections")
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
            connection.sleep(10)

    for links in ["Policies"], ["Users", HOSTILE], ["Vhosts"]:
        console.follow(*links)
        console.do("Delete", within=console.row(HOSTILE) if len(links) == 1 else None)
        console.expect_page(links[0])
        expect(console.main).not_to_contain_text(HOSTILE)


def test_the_broker_pages_the_queues_and_polls_disturb_nothing(console, broker):
    for n in range(60):
        broker.ch.queue_declare(f"q{n:02}")
    names = console.main.locator("tbody a")
    console.follow("Shards")
    expect(console.card("Load").get_by_role("link")).to_have_count(2)
    with console.page.expect_response(re.compile(r"/api/queues\?")) as listing:
        console.follow("Queues")
    assert len(listing.value.json()["items"]) == 50
    console.press("Next")
    expect(names).to_have_text([f"q{n}" for n in range(50, 60)])

    search = console.main.get_by_role("searchbox")
    search.fill("q1")
    expect(names).to_have_count(10)
    broker.publish("", "q13", b"")
    console.press("Ready")
    expect(names.first).to_have_text("q13")

    names.first.focus()
    names.first.select_text()
    broker.fill(["q17"], 2)
    console.skip_to_next_poll()
    expect(names.first).to_have_text("q17")
    expect(names.nth(1)).to_be_focused()
    assert console.page.evaluate("String(getSelection())") == "q13"
    expect(search).to_have_value("q1")

    console.page.keyboard.press("Enter")
    console.expect_page("q13")
    console.page.go_back()
    expect(names).to_have_count(10)
    expect(names.first).to_have_text("q17")

    console.set_hidden(True)
    console.page.evaluate("window.fetches = 0; fetch = (real => (...all) => (fetches++, real(...all)))(fetch); null")
    console.skip_to_next_poll()
    assert console.page.evaluate("fetches") == 0
    console.set_hidden(False)
    assert console.page.evaluate("fetches") > 0


def test_definitions_are_checked_before_import_and_can_be_downloaded(console, broker):
    def upload(**definitions):
        saved_on_windows = json.dumps(definitions, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        file = {"name": "shop.json", "mimeType": "application/json", "buffer": saved_on_windows}
        console.main.get_by_label("File").set_input_files(file)
        console.press("Check and import")

    name = broker.name()
    queue = {"vhost": "/", "name": name, "durable": True, "auto_delete": False, "arguments": {}}
    console.follow("Definitions")
    upload(queues=[{**queue, "vhost": "nowhere"}])
    expect(console.main.get_by_role("alert")).to_contain_text("nowhere")

    upload(queues=[queue], parameters=[{"vhost": "/", "component": "shovel", "name": "to-cloud", "value": {}}])
    expect(console.dialog).to_contain_text("to-cloud")
    assert not broker.exists(name)
    console.finish()
    assert broker.exists(name)

    with console.page.expect_download() as download:
        console.press("Download")
    assert [queue["name"] for queue in json.loads(Path(download.value.path()).read_text())["queues"]] == [name]


def test_an_edit_keeps_the_password_and_protection_and_warnings_show(console, broker):
    api = Api(broker.server.http_url)
    console.follow("Users", "viewer")
    console.press("Edit", console.card("Account"))
    console.dialog.get_by_label("monitoring").check()
    api.put("users/viewer", {"password": "changed meanwhile"})
    console.finish()
    assert Api(broker.server.http_url, ("viewer", "changed meanwhile")).get("nodes")

    console.follow("Vhosts")
    console.do("Protect")
    expect(console.main.get_by_role("button", name="Delete")).to_have_count(0)
    assert api.status("DELETE", "vhosts/%2F") == 412
    console.do("Unprotect")
    assert api.get("vhosts/%2F")["protected_from_deletion"] is False

    old = {"vhost": "/", "name": "old", "pattern": "^q", "definition": {"queue-mode": "lazy"}, "legacy_reach": True}
    api.post("definitions", {"policies": [old]})
    console.follow("Policies")
    expect(console.row("old")).to_contain_text("legacy reach")
    console.press("Edit")
    expect(console.dialog).to_contain_text("quorum queues only until it is saved again")
    console.finish()
    expect(console.row("old")).not_to_contain_text("legacy reach")


@pytest.mark.parametrize("flags", [["--disk-free-min", "1000PiB"]], ids=["full_disk"])
def test_the_overview_shows_an_alarm_and_says_when_the_broker_is_gone(console, broker):
    expect(console.main.get_by_role("alert")).to_contain_text("disk")
    expect(console.card("Messages per second")).to_contain_text("Published 0/s")
    broker.server.stop()
    console.skip_to_next_poll()
    expect(console.page.get_by_text("The broker does not answer")).to_be_visible()


def test_logins_and_tags(console):
    menu = console.page.get_by_role("navigation").get_by_role("link")
    for_everyone = ["Queues", "Exchanges", "Connections", "Channels"]
    console.follow("Users")
    console.press("Add user")
    console.submit({"Name": "viewer", "Password": "would replace the old one"})
    expect(console.dialog.get_by_role("alert")).to_have_text("That name is already taken.")
    console.page.reload()
    console.press("Log out", console.page)

    console.try_login("viewer", "wrong")
    expect(console.main.get_by_role("alert")).to_be_visible()
    console.log_in("viewer")
    console.expect_page("Not allowed")
    expect(menu).to_have_text(["Overview", *for_everyone, "Limits"])
    console.follow("Queues")
    console.press("Declare queue")
    console.submit({"Name": "forbidden"})
    expect(console.dialog.get_by_role("alert")).to_contain_text("forbidden")
    console.press("Cancel", console.dialog)
    console.press("Log out", console.page)

    with console.page.expect_request("**/api/whoami") as request:
        console.log_in("watcher")
    expect(menu).to_have_text(["Overview", "Shards", *for_everyone, "Events", "Limits"])
    login = {"Authorization": request.value.headers["authorization"]}
    assert console.page.request.delete(f"{console.url}/api/login", headers=login).ok
    console.skip_to_next_poll()
    expect(console.main.get_by_role("alert")).to_have_text("Your login has ended. Log in again.")


def test_another_site_cannot_make_the_browser_act(console, broker):
    queue = broker.queue()
    publish_url = f"{console.url}/api/exchanges/%2F/amq.default/publish"
    message = json.dumps({"routing_key": queue, "payload": "", "payload_encoding": "string", "properties": {}})
    post = "([url, body]) => fetch(url, {method: 'POST', body, mode: 'no-cors', credentials: 'include'}).then(() => {})"

    # The worst case: the browser also remembers a Basic login, which it adds to requests by itself.
    page = console.page.context.new_page()
    page.goto(f"{console.url}/api/whoami".replace("//", "//guest:guest@"))
    page.goto(console.url)
    page.evaluate(post, [publish_url, message])
    assert broker.ready(queue) == 1

    with other_site() as url:
        page.goto(url)
        with page.expect_response(publish_url) as response:
            page.evaluate(post, [publish_url, message])
        assert response.value.status == 403

        attempt = "([url, method]) => fetch(url, {method, credentials: 'include'}).then(() => 'done', () => 'refused')"
        for method in "GET", "DELETE":
            assert page.evaluate(attempt, [f"{console.url}/api/queues/%2F/{queue}", method]) == "refused"

        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.evaluate(
                "src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", console.url
            )
    assert broker.ready(queue) == 1
    page.close()
