"""What a start adds to the catalog: a folder of definitions, definitions that differ, and RabbitMQ's variables."""

import json

import pytest

from accounts import Logins, definitions_flags, password_of, permission, take, user
from management import Api, names
from test_http_definitions import binding, exchange, queue


def inside(vhost, **lists):
    return {kind: [{**entry, "vhost": vhost} for entry in entries] for kind, entries in lists.items()}


def warnings(server):
    return json.dumps([entry for entry in server.log if entry["level"] == "WARN"], ensure_ascii=False)


@pytest.fixture
def folder(tmp_path):
    """Each file needs something from a later one. The last is a link into a hidden folder, as Kubernetes makes it."""
    (tmp_path / "..data").mkdir()
    files = {
        "1-bindings.json": inside("v", bindings=[binding("amq.fanout", "q")]),
        "2-queues.JSON": {**inside("v", queues=[queue("q")]), "users": [{"name": "ann", "password": "earlier"}]},
        "..data/3.json": {"vhosts": [{"name": "v"}], "users": [user("ann")], "permissions": [permission("ann", "v")]},
        "4.json.bak": {"users": [{"name": "ann", "password": "outdated"}]},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "3.json").symlink_to("..data/3.json")
    (tmp_path / ".3.json.swp").write_bytes(b"\xff")
    return tmp_path


def test_the_json_files_of_a_folder_are_imported_as_one(new_server, folder):
    server = new_server(flags=["--definitions", folder]).start()
    with Logins(server.url) as logins:
        channel = logins.channel("ann", "v")
        channel.basic_publish("amq.fanout", "", b"bound")
        assert take(channel, "q") == [b"bound"]
    assert all(name in warnings(server) for name in ("4.json.bak", "(2-queues.JSON) sets", "(3.json) sets again"))
    assert "..data" not in warnings(server) and "swp" not in warnings(server)


@pytest.mark.parametrize("content", ['{"queues": [', '{"queues": [{"name": "q"}]}'], ids=["no-json", "bad-entry"])
def test_a_bad_file_of_a_folder_is_named(new_server, folder, content):
    (folder / "culprit.json").write_text(content)
    new_server(flags=["--definitions", folder]).check_refusal_to_start("culprit.json")


def test_an_empty_folder_is_a_warning(new_server, tmp_path):
    assert "has no .json file" in warnings(new_server(flags=["--definitions", tmp_path]).start())


BEFORE = inside(
    "/", queues=[queue("q", x_max_length=5)], exchanges=[exchange("x", "fanout"), exchange("hash", "x-consistent-hash")]
)
AFTER = inside(
    "/",
    queues=[queue("q", x_max_length=9), queue("added")],
    exchanges=[exchange("x", "topic"), exchange("hash", "direct")],
    bindings=[binding("x", "q"), *({**binding("hash", "added"), "routing_key": key} for key in ("no weight", "3"))],
)


def check_that_the_existing_ones_are_kept(server):
    api = Api(server.http_url)
    assert api.get("queues/{v}/q")["arguments"]["x-max-length"] == 5
    assert api.get("exchanges/{v}/x")["type"] == "fanout"
    assert names(api.get("queues/{v}")) == ["added", "q"]
    assert len(api.get("bindings/{v}/e/x/q/q")) == 1
    assert [it["routing_key"] for it in api.get("bindings/{v}/e/hash/q/added")] == ["3"]
    for words in "existing one is kept", "x-max-length", "exchange 'x'", "no weight":
        assert words in warnings(server)


def test_what_differs_is_kept_with_a_warning_and_the_rest_is_imported(new_server, tmp_path):
    server = new_server(flags=definitions_flags(tmp_path, BEFORE)).start()
    server.flags = definitions_flags(tmp_path, AFTER)
    check_that_the_existing_ones_are_kept(server.restart())


def test_a_node_learns_of_a_difference_only_from_its_cluster(new_cluster, tmp_path):
    cluster = new_cluster(shards=[1]).start()
    cluster.stop(3)
    cluster.api().post("definitions", BEFORE)
    cluster[3].wipe()
    cluster[3].flags = definitions_flags(tmp_path, AFTER)
    cluster.start(3)
    check_that_the_existing_ones_are_kept(cluster[3])


IMAGE = {"RABBITMQ_DEFAULT_USER": "owner", "RABBITMQ_DEFAULT_PASS": password_of("owner"), "RABBITMQ_DEFAULT_VHOST": "v"}


def check_first_login(server, name, password, vhost):
    api = Api(server.http_url, (name, password))
    assert (names(api.get("users")), names(api.get("vhosts"))) == ([name], [vhost])
    with Logins(server.url) as logins:
        logins.channel(name, vhost, password).queue_declare("q", durable=True)


def test_the_variables_of_rabbitmq_s_image_count_on_the_first_start_only(new_server):
    server = new_server(env=IMAGE).start()
    check_first_login(server, "owner", password_of("owner"), "v")
    server.env = dict.fromkeys(IMAGE, "late")
    check_first_login(server.restart(), "owner", password_of("owner"), "v")
    assert "--default-vhost counts only" in warnings(server)


def test_the_variables_make_one_user_and_one_vhost_in_a_cluster(new_cluster):
    for node in new_cluster(shards=[1], env=IMAGE).start():
        check_first_login(node, "owner", password_of("owner"), "v")


@pytest.mark.parametrize(
    "env, expected, warning",
    [
        ({"RABBITMQ_DEFAULT_USER": "owner"}, ("owner", "guest", "/"), "everybody knows"),
        ({"RABBITMQ_DEFAULT_PASS": "pass", "RABBITMQ_DEFAULT_USER": ""}, ("guest", "pass", "/"), "only from loopback"),
        ({"RABBITMQ_DEFAULT_VHOST": "v"}, ("guest", "guest", "v"), ""),
        (
            {**IMAGE, "SHARDMQ_DEFAULT_USER": "own", "SHARDMQ_DEFAULT_VHOST": "/"},
            ("own", password_of("owner"), "/"),
            "",
        ),
    ],
    ids=["user", "password", "vhost", "own-settings-win"],
)
def test_each_variable_works_alone(new_server, env, expected, warning):
    server = new_server(env=env).start()
    check_first_login(server, *expected)
    assert warning in warnings(server)


@pytest.mark.parametrize(
    "env, words",
    [
        ({"RABBITMQ_DEFAULT_USER": "owner", "RABBITMQ_DEFAULT_PASS_FILE": "secret"}, "RABBITMQ_DEFAULT_PASS_FILE"),
        ({"SHARDMQ_DEFAULT_USER": "owner", "RABBITMQ_DEFAULT_USER": "other"}, "--default-password"),
    ],
    ids=["password-file", "own-user"],
)
def test_no_user_gets_the_default_password_by_mistake(new_server, env, words):
    new_server(env=env).check_refusal_to_start(words)


@pytest.mark.parametrize("password, users", [("", ["ann"]), ("secret", ["ann", "owner"])], ids=["none", "given"])
def test_beside_definitions_the_image_s_user_needs_a_password(new_server, tmp_path, password, users):
    env = {"RABBITMQ_DEFAULT_USER": "owner", "RABBITMQ_DEFAULT_PASS": password}
    server = new_server(env=env, flags=definitions_flags(tmp_path, {"users": [user("ann", "administrator")]})).start()
    assert names(Api(server.http_url, ("ann", password_of("ann"))).get("users")) == users
    assert ("ignoring RABBITMQ_DEFAULT_USER" in warnings(server)) == (not password)
