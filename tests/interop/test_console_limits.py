"""The console's page of limits, in a real browser."""

import pytest
from playwright.sync_api import expect

from browser import Console
from quotas import BODY, flooding, send_many

pytestmark = pytest.mark.time_limit(90)


def test_limits_are_set_watched_edited_and_cleared(console, new_site):
    site = new_site()
    name, queue = site.user("management"), site.queue()
    console.open(site.http_url)
    console.log_in()
    console.follow("Limits")
    expect(console.main).to_contain_text("No limits are set.")

    console.do("Limit a vhost", {"Vhost": site.vhost, "Limit": "max-queues", "Value": "1"})
    expect(console.row("max-queues")).to_contain_text("reached")
    console.do("Limit a vhost", {"Vhost": site.vhost, "Limit": "max-message-bytes", "Value": "1.5", "Unit": "KiB"})
    assert site.api.get("vhost-limits/{v}")[0]["value"] == {"max-queues": 1, "max-message-bytes": 1536}
    console.press("Limit a user")
    console.submit({"User": "absent", "Limit": "max-publish-rate", "Value": "3"})
    expect(console.dialog.get_by_role("alert")).to_contain_text("absent")
    console.finish({"User": name})

    with flooding(site.wire_as(name), "nowhere"):
        expect(console.row("max-publish-rate")).to_contain_text("slowed")
        for _ in range(2):
            site.publish("", queue, BODY)
        send_many(site.wire(), queue, 1)
        held = console.row("max-message-bytes")
        for text in "blocked", "2 KiB", "2 publishers waiting":
            expect(held).to_contain_text(text)

        console.press("Edit", held)
        expect(console.dialog.get_by_label("Value")).to_have_value("1536")
        console.finish({"Value": "2", "Unit": "GiB"})
        expect(held).to_contain_text("2 GiB")
        site.until(lambda: site.ready(queue) == 3)

    console.do("Clear", within=console.row("max-queues"))
    expect(console.row("max-queues")).to_have_count(0)
    site.queue()

    reader = Console(console.page.context.browser.new_context())
    reader.open(site.http_url)
    reader.log_in(name)
    reader.follow("Limits")
    expect(reader.row("max-publish-rate")).to_contain_text("3/s")
    expect(reader.main.get_by_role("button", name="Edit")).to_have_count(0)
    assert console.faults == reader.faults == []
