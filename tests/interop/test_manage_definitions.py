"""`shardmq definitions`."""

import json
import stat

import pytest

from accounts import SAMPLE, SAMPLE_PASSWORDS, Logins, take
from manage import Commands, stand_in

pytestmark = pytest.mark.time_limit(30)


def queue(name, **arguments):
    return {"name": name, "vhost": "/", "durable": True, "auto_delete": False, "arguments": arguments}


def test_export_of_rabbitmq_is_pulled_in_one_command(managed, shardmq):
    with stand_in(lambda *_: (200, SAMPLE.read_bytes())) as (url, requests):
        assert "would import 3 vhosts, 7 users" in shardmq("definitions", "import", "--from", url, "--dry-run")
        shardmq.fails("definitions", "import", "--from", url, saying=["1 existing user (guest)", "--yes"])
        assert shardmq("queues") == "no queues\n"
        assert "16 queues" in shardmq("definitions", "import", "--from", url, "--yes")
    assert set(requests) == {("GET", "/api/definitions")}

    with Logins(managed.server.url) as logins:
        channel = logins.channel("shop-app", "shop", SAMPLE_PASSWORDS["shop-app"])
        channel.basic_publish("orders", "vip", b"order")
        assert take(channel, "orders.priority") == [b"order"]


def test_export_is_private_and_restores_elsewhere(managed, shardmq, new_broker, tmp_path):
    managed.queue(name="jobs", bind="amq.direct", key="new")
    backup, link = tmp_path / "backup.json", tmp_path / "latest.json"
    backup.write_text("an older export")
    backup.chmod(0o644)
    link.symlink_to(backup)

    assert "1 queue, 1 binding" in shardmq.run("definitions", "export", link).stderr
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert shardmq("definitions", "export") == backup.read_text()
    assert shardmq.run("definitions", "export", "/dev/stdout").stdout == backup.read_text()
    shardmq.fails("definitions", "export", backup, "--vhost", "absent", saying=["absent"])
    shardmq.fails("definitions", "export", tmp_path / "absent/backup.json", saying=["cannot write", "absent"])

    other = new_broker()
    as_windows_saves_it = "\ufeff" + backup.read_text().replace("\n", "\r\n")
    Commands(other.server.http_url)("definitions", "import", "-", "--yes", stdin=as_windows_saves_it)
    other.publish("amq.direct", "new", b"job")
    assert other.bodies("jobs") == [b"job"]


def test_one_vhost_is_copied_to_another(managed, shardmq):
    managed.queue(name="jobs")
    shardmq("vhosts", "add", "copy")
    shardmq("users", "grant", "guest", "--vhost", "copy")
    shardmq("definitions", "import", "-", "--vhost", "copy", stdin=shardmq("definitions", "export", "--vhost", "/"))
    with Logins(managed.server.url) as logins:
        assert logins.channel("guest", "copy").queue_declare("jobs", passive=True).method.queue == "jobs"


def test_what_is_not_honoured_is_named(managed, shardmq):
    jobs = managed.name()
    file = json.dumps({"queues": [queue(jobs), queue("history", **{"x-queue-type": "stream"})]})
    shardmq.fails("definitions", "import", "-", "--dry-run", stdin=file, status=3, saying=["would be", "history"])
    assert not managed.exists(jobs)
    report = shardmq.json("definitions", "import", "-", stdin=file, status=3)
    assert report["imported"] and len(report["not_honoured"]) == 1
    assert managed.exists(jobs)


def test_conflict_is_named_and_changes_nothing(managed, shardmq):
    old, new = managed.queue(), managed.name()
    file = json.dumps({"queues": [queue(new), queue(old, **{"x-max-length": 1})]})
    shardmq.fails("definitions", "import", "-", stdin=file, saying=[old])
    report = shardmq.json("definitions", "import", "-", stdin=file, status=1)
    assert not report["imported"] and old in report["problems"][0]
    assert not managed.exists(new)


def test_bad_files_and_dry_runs_send_nothing_to_another_broker(tmp_path, case_limit):
    """RabbitMQ ignores `dry_run`, and would import."""
    file = tmp_path / "definitions.json"
    with stand_in(lambda *_: (200, {"product_name": "RabbitMQ"})) as (url, requests):
        for content, words in (b'{\n"queues": [', "line 2"), (b"[]", "object"), (b'{"\xe4": 1}', "UTF-8"):
            file.write_bytes(content)
            Commands(url).fails("definitions", "import", file, saying=[str(file), words])
        Commands(url).fails("definitions", "import", SAMPLE, "--dry-run", saying=["only shardmq has --dry-run"])
    assert requests == [("GET", "/api/overview")]
