"""Finding and fixing single messages in the console."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from client import Broker
from features import dead_letter_to, reject

pytestmark = pytest.mark.time_limit(90)

MARKUP = "<b>poison</b>"


@pytest.fixture
def broker(new_server):
    server = new_server(shards=2).start()
    instance = Broker(server.url, server)
    yield instance
    instance.disconnect()


@pytest.fixture
def console(console, broker):
    console.open(broker.server.http_url)
    console.log_in()
    return console


def search(console, text):
    console.card("Messages").get_by_role("searchbox").fill(text)
    console.page.keyboard.press("Enter")


def test_every_large_message_is_on_some_page(console, broker):
    queue = broker.queue()
    for n in range(11):
        broker.publish("", queue, (b"large %d" % n).ljust(4 << 20))
    console.follow("Queues", queue)
    console.press("Browse")
    messages = console.card("Messages")
    for text in "", "large":
        search(console, text)
        expect(messages.locator("summary code")).to_have_text([f"large {n}" for n in range(10)])
        expect(messages).to_contain_text("1–10 of 11")
        console.press("Next", messages)
        expect(messages.locator("summary code")).to_have_text(["large 10"])


def test_search_sum_up_download_delete_move_and_redrive(console, broker):
    dead, other = broker.queue(name="dead"), broker.queue(name="other")
    work = broker.queue(dead_letter_to(dead), name="work")
    for n in range(14):
        broker.publish("", work, MARKUP.encode() if n == 12 else b"order %d" % n)
        reject(broker, work)
    broker.publish("", work, b"late", expiration="0")
    broker.until(lambda: broker.ready(dead) == 15)
    console.follow("Queues", dead)
    console.press("Browse")
    messages = console.card("Messages")
    previews = messages.locator("summary code")

    search(console, "POISON")
    expect(previews).to_have_text([MARKUP])
    previews.click()
    with console.page.expect_download() as download:
        console.press("Download body")
    assert Path(download.value.path()).read_text() == MARKUP
    console.do("Delete message")
    expect(messages).to_contain_text("No message matches.")

    search(console, "")
    console.press("Sum up dead letters")
    expect(messages).to_contain_text("14 dead letters among 14 messages.")
    expect(console.row("rejected").get_by_role("cell")).to_have_text(["rejected", "work", "13", "Show"])
    console.press("Show", console.row("expired"))
    expect(previews).to_have_text(["late"])
    previews.click()
    console.do("Move message", {"To queue": other})
    expect(console.row("expired")).to_have_count(0)

    console.press("Show all")
    expect(previews).to_have_count(10)
    expect(messages.get_by_role("button", name="Redrive chosen")).to_be_hidden()
    for number in 1, 3, 4:
        messages.get_by_label(f"Choose message {number}", exact=True).check()
    broker.get(dead, auto_ack=False)
    console.press("Redrive chosen")
    console.submit()
    expect(console.dialog.get_by_role("alert")).to_contain_text("Moved 2 messages. Skipped 1:")
    expect(console.dialog.get_by_role("alert")).to_contain_text("a consumer has it")
    assert (broker.bodies(work), broker.bodies(other)) == ([b"order 2", b"order 3"], [b"late"])
    assert broker.bodies(dead) == [b"order %d" % n for n in (1, *range(4, 12), 13)]
