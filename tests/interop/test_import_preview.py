"""The preview of an import, and the refusal of the wrong file or target."""

import json

import pytest
from playwright.sync_api import expect

from accounts import SAMPLE, permission, user
from manage import Commands, stand_in
from management import names

pytestmark = [pytest.mark.shardmq_only("RabbitMQ has no preview, and accepts any object"), pytest.mark.time_limit(90)]

NOT_DEFINITIONS = {"name": "shop", "version": "1.0.0"}
TWO_VHOSTS = {
    "vhosts": [{"name": "live"}, {"name": "<b>test</b>"}],
    "queues": [{"vhost": "live", "name": "jobs"}, {"vhost": "<b>test</b>", "name": "jobs"}],
}


def outcomes(preview):
    return {kind: {key: n for key, n in counts.items() if n} for kind, counts in preview["counts"].items()}


def queues(site):
    return names(site.api.get("queues/{v}"))


def test_an_export_previews_as_the_same_and_each_change_is_counted(new_site):
    site = new_site()
    site.api.post("definitions", SAMPLE.read_bytes())
    site.ch.queue_bind(site.ch.queue_declare("transient").method.queue, "amq.direct", "k")
    site.policy({"max-length": 1})
    before = site.everything()
    same = {kind: {"same": len(entries)} for kind, entries in before.items() if isinstance(entries, list) and entries}
    assert outcomes(site.api.post("definitions", before, preview="true")) == same

    here = {"vhost": site.vhost}
    file = {
        "vhosts": [{"name": site.vhost, "limits": {"max-queues": 9}}, {"name": "new"}],
        "users": [user("guest", "administrator"), user("new")],
        "permissions": [permission("guest", site.vhost, read="")],
        "policies": [{**here, "name": "p", "pattern": "^q$", "definition": {"max-length": 2}}],
        "queues": [{**here, "name": "new"}, {**here, "name": "new"}],
        "parameters": [{**here, "component": "shovel", "name": "s", "value": {}}],
    }
    preview = site.api.post("definitions", file, preview="true")
    assert outcomes(preview) == {
        "vhosts": {"new": 1, "same": 1},
        "vhost_settings": {"new": 1},
        "users": {"new": 1, "changed": 1},
        "permissions": {"changed": 1},
        "policies": {"changed": 1},
        "queues": {"new": 1, "same": 1},
        "parameters": {"ignored": 1},
    }
    assert preview["vhosts"] == [site.vhost, "new"]
    assert [line.split()[0] for line in preview["changed"]] == ["user", "permissions", "policy"]

    command = "definitions", "import", "-", "--dry-run"
    printed = Commands(site.http_url).run(*command, stdin=json.dumps(file), status=3).stdout
    assert ["users", "1", "1", "0", "0"] in [line.split() for line in printed.splitlines()]
    assert "user 'guest'" in printed

    bad = {"queues": [{**here, "name": "transient", "durable": True}, {**here, "name": 7}]}
    refusal = site.api.refused(400, "POST", "definitions", bad, preview="true")
    assert outcomes(refusal) == {"queues": {"conflicting": 1, "invalid": 1}}
    assert site.everything() == before


def test_the_api_and_the_command_refuse_the_wrong_file_or_target(site):
    before = site.definitions()
    for path in "definitions", "definitions/{v}":
        for file in {}, NOT_DEFINITIONS:
            site.api.refused(400, "POST", path, file, "no definitions")
    site.api.refused(400, "POST", "definitions/{v}", TWO_VHOSTS, "2 vhosts", "'live'", "merge")
    assert site.definitions() == before
    assert site.api.status("POST", "definitions/{v}", before) == 204
    assert site.api.status("POST", "definitions/{v}", {"queues": TWO_VHOSTS["queues"][:1]}) == 204
    assert queues(site) == ["jobs"]

    # RabbitMQ would accept both.
    with stand_in(lambda *_: (200, {})) as (url, requests):
        command, into = Commands(url), ("definitions", "import", "-", "--vhost", "shop")
        command.fails(*into, stdin=json.dumps(NOT_DEFINITIONS), saying=["no definitions"])
        command.fails(*into, stdin=json.dumps(TWO_VHOSTS), saying=["2 vhosts", "merge"])
    assert requests == []


def test_the_console_shows_the_counts_and_the_refusals(console, site):
    site.queue(name="old")

    def upload(file):
        chosen = {"name": "file.json", "mimeType": "application/json", "buffer": json.dumps(file).encode()}
        console.main.get_by_label("File").set_input_files(chosen)
        console.press("Check and import")

    console.open(site.http_url)
    console.log_in()
    console.follow("Definitions")
    console.main.get_by_label("Into").select_option(site.vhost)
    for file, words in (NOT_DEFINITIONS, "none of the lists"), ({"queues": []}, "are empty"), (TWO_VHOSTS, "merge"):
        upload(file)
        expect(console.main.get_by_role("alert")).to_contain_text(words)
        expect(console.dialog).to_have_count(0)
    expect(console.card("Import")).to_contain_text("The file has 2 vhosts: <b>test</b>, live.")
    expect(console.row("Vhosts").get_by_role("cell")).to_have_text(["Vhosts", "0", "0", "0", "2"])
    assert queues(site) == ["old"]

    exported = site.definitions()
    upload({**exported, "queues": [*exported["queues"], {"name": "jobs"}]})
    cells = console.dialog.get_by_role("row").filter(has_text="Queues").get_by_role("cell")
    expect(cells).to_have_text(["Queues", "1", "0", "1", "0"])
    assert queues(site) == ["old"]
    console.finish()
    assert queues(site) == ["jobs", "old"]
