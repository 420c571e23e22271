"""Settings from flags, variables and a file: precedence, spelling and errors."""

import codecs
import os
import re
import ssl
import subprocess

import pika
import pytest
import trustme
from pika import spec

from accounts import Logins, definitions_flags, permission, user
from client import Broker
from server import BINARY, REPOSITORY, STOP_S
from wire import Wire

SECRET = "top-secret"


@pytest.fixture
def configured(new_server, tmp_path):
    """Makes a server with this file, and with no flag for the listeners or the shards."""

    def make(content="", flags=(), **variables):
        path = tmp_path / "shardmq.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        env = {"SHARDMQ_LISTEN": "127.0.0.1:0", **variables}
        env = {name: value for name, value in env.items() if value is not None}
        return new_server(shards=None, listen=(), flags=["--config", path, *flags], env=env)

    return make


@pytest.fixture
def authority(tmp_path):
    """Writes ca.pem, and a certificate with its key as broker.pem, beside the file."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "broker.pem")
    return ca


def expect_error(server, *words):
    server.check_refusal_to_start(*words)
    assert server.process.returncode == 2
    assert SECRET not in server.output and "\x1b" not in server.output


def flags_in_help():
    usage = subprocess.run([BINARY, "serve", "--help"], capture_output=True, text=True, check=True).stdout
    names = re.findall(r"^ {6}--([a-z-]+)", usage, re.MULTILINE)
    assert {"config", "listen", "tls-require-client-cert"} <= set(names)
    return [name for name in names if name != "config"]


@pytest.mark.parametrize(
    "flags, variables, expected",
    [([], {}, 3), ([], {"SHARDMQ_SHARDS": "4"}, 4), (["--shards", "5"], {"SHARDMQ_SHARDS": "4"}, 5)],
    ids=["file", "variable", "flag"],
)
def test_flag_beats_variable_beats_file(configured, flags, variables, expected):
    assert configured("shards = 3", flags, **variables).start().ready["shards"] == expected


@pytest.mark.parametrize(
    "flags, variable, expected",
    [
        ([], None, ["127.0.0.2", "127.0.0.3"]),
        ([], "127.0.0.4:0, 127.0.0.5:0", ["127.0.0.4", "127.0.0.5"]),
        (["--listen", "127.0.0.6:0"], "127.0.0.4:0", ["127.0.0.6"]),
    ],
    ids=["file", "variable", "flag"],
)
def test_list_is_replaced_whole(configured, flags, variable, expected):
    server = configured('listen = ["127.0.0.2:0", "127.0.0.3:0"]', flags, SHARDMQ_LISTEN=variable).start()
    assert [address.split(":")[0] for address in server.ready["listen"].split(",")] == expected


def test_variable_names_the_file_unless_a_flag_does(new_server, configured, tmp_path):
    other = tmp_path / "other.toml"
    other.write_text("shards = 5")
    assert new_server(shards=None, env={"SHARDMQ_CONFIG": str(other)}).start().ready["shards"] == 5
    assert configured("shards = 3", SHARDMQ_CONFIG=str(other)).start().ready["shards"] == 3


def test_every_flag_is_a_variable_and_a_key_and_is_documented(tmp_path):
    """An empty value is wrong for any setting, so the error shows that it was read."""
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    quiet = {**os.environ, "SHARDMQ_LISTEN": "127.0.0.1:0", "SHARDMQ_HTTP": "off"}
    for name in flags_in_help():
        variable = "SHARDMQ_" + name.upper().replace("-", "_")
        (tmp_path / "a.toml").write_text(f'{name} = ""')
        for origin, env in (variable, {variable: ""}), (f"a.toml, line 1, {name}", {"SHARDMQ_CONFIG": "a.toml"}):
            result = subprocess.run(
                [BINARY, "serve"], env={**quiet, **env}, cwd=tmp_path, capture_output=True, text=True, timeout=STOP_S
            )
            assert f"{origin}: the value is empty" in result.stderr
        assert f"`{name}`" in manual


@pytest.mark.parametrize("variable, is_required", [(None, True), ("false", False), ("0", False), ("yes", True)])
def test_tls_from_three_sources_with_a_switch(configured, authority, tmp_path, variable, is_required):
    server = configured(
        'tls-cert = "broker.pem"\ntls-client-ca = "ca.pem"\ntls-require-client-cert = true',
        ["--tls-listen", "127.0.0.1:0"],
        SHARDMQ_TLS_KEY=str(tmp_path / "broker.pem"),
        SHARDMQ_TLS_REQUIRE_CLIENT_CERT=variable,
    ).start()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    wire = Wire(pika.URLParameters(f"amqp://{server.ready['tls_listen']}"), handshake=False)
    with context.wrap_socket(wire.sock, server_hostname="127.0.0.1") as wire.sock:
        if is_required:
            with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
                wire.sock.recv(1)
        else:
            wire.log_in()


def test_switch_that_is_off_requires_nothing(configured):
    assert "tls_listen" not in configured("tls-require-client-cert = false").start().ready


@pytest.mark.parametrize(
    "content, flags, variables, words",
    [
        ('shards = 1\ndefault-user = "ann"', [], {}, ["line 2, default-user", "--default-password"]),
        ("", [], {"SHARDMQ_DEFAULT_PASSWORD": SECRET}, ["SHARDMQ_DEFAULT_PASSWORD", "--default-user"]),
        ('tls-listen = "127.0.0.1:0"', [], {"SHARDMQ_TLS_CERT": "c.pem"}, ["line 1, tls-listen", "--tls-key"]),
        ('https = "127.0.0.1:0"', ["--tls-key", "k.pem"], {}, ["line 1, https", "--tls-cert"]),
        ("", ["--tls-cert", "c.pem"], {}, ["--tls-cert: this also needs", "--tls-listen", "--https"]),
    ],
)
def test_setting_without_its_partner_is_named(configured, content, flags, variables, words):
    expect_error(configured(content, flags, **variables), *words)


def test_relative_path_starts_at_the_folder_of_the_file(configured, tmp_path):
    definitions = {"vhosts": [{"name": "/"}], "users": [user("ann")], "permissions": [permission("ann", "/")]}
    _, path = definitions_flags(tmp_path, definitions)
    with Logins(configured(f'definitions = "{path.name}"').start().url) as logins:
        logins.channel("ann", "/").queue_declare("q", durable=True)


@pytest.mark.parametrize(
    "encoding, mark",
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
    ],
)
def test_file_saved_on_windows(configured, encoding, mark):
    text = 'shards = 3 # drei\r\ndefault_user = "zoë"\r\n\r\ndefault-password = "-pä, ss=#"\r\n'
    server = configured(mark + text.encode(encoding)).start()
    assert server.ready["shards"] == 3
    with Logins(server.url) as logins:
        logins.channel("zoë", "/", "-pä, ss=#").queue_declare("q", durable=True)
    expect_error(configured(mark + (text + "sync = 1\r\n").encode(encoding)), "line 5, sync")


def test_legacy_encoding_matters_only_in_a_value(configured):
    assert configured("# größer\nshards = 3".encode("cp1252")).start().ready["shards"] == 3
    expect_error(configured('default-password = "größer"'.encode("cp1252")), "line 1, default-password", "UTF-8")


@pytest.mark.parametrize(
    "size, shown",
    [('"15MiB"', "15.0 MiB"), ('"2 MB"', "1.9 MiB"), ('"1.5 mib"', "1.5 MiB"), ("1_048_576", "1.0 MiB")],
)
def test_size_is_read_as_written(configured, size, shown):
    """The error for too small a limit shows what was understood."""
    expect_error(configured(f"memory-limit = {size}"), f"line 1, memory-limit: it is {shown}")


def test_duration_from_the_file_takes_effect(configured):
    broker = Broker(configured('consumer-timeout = "200 ms"\nmemory-limit = "2 GB"').start().url)
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 1)
    wire.consume(queue)
    wire.expect(spec.Basic.Deliver)
    wire.expect_channel_error(406, "timed out")
    broker.disconnect()


@pytest.mark.parametrize(
    "line, words",
    [
        ('memory-limt = "1GiB"', ['"memory-limt"', "did you mean memory-limit?"]),
        ('SHARDMQ_DATA_DIR = "data"', ["did you mean data-dir?"]),
        (f'default-pass = "{SECRET}"', ["did you mean default-password?"]),
        ("vm_memory_high_watermark = 0.4", ["unknown key", "--help"]),
        ('config = "other.toml"', ["unknown key"]),
        ('"\\u001b[2J" = 1', ["unknown key"]),
        ('[tls]\ncert = "c.pem"', ['"tls" is a table']),
        ('memory-limit = "plenty"', ["memory-limit: expected a size"]),
        ('memory-limit = "1,5 GB"', ["memory-limit: expected a size"]),
        ("memory-limit = 0.4", ["memory-limit", "float"]),
        ("memory-limit = 2GiB", ["memory-limit: not valid TOML"]),
        ("disk-free-min = -1", ["disk-free-min: expected a size"]),
        ("consumer-timeout = 30", ["consumer-timeout", "unit"]),
        ("shards = 0", ["shards", "1024"]),
        ("shards = [1, 2]", ["shards", "array"]),
        ("cpus = [1023]", ["cpus", "CPU 1023"]),
        ('listen = ["127.0.0.1:0", 5672]', ["listen", "expected an address"]),
        ("listen = []", ["listen", "empty"]),
        ('sync = "never"', ["sync: expected one of: always, interval"]),
        ('tls-require-client-cert = "maybe"', ["tls-require-client-cert: expected true or false"]),
        ('data-dir = "~/data"', ["data-dir", "~"]),
        ('log-format = "text"', ["log-format", "duplicate"]),
        ('log_format = "text"', ["log_format: it is set twice"]),
        ("default-password = 1_000", ["default-password", "in quotes"]),
        (f"default-password = {SECRET}", ["default-password: not valid TOML"]),
        (f"default-password: {SECRET}", ["default-password: not valid TOML"]),
        (f'default-password = "{SECRET}', ["default-password: not valid TOML"]),
        (f'default-password = ["{SECRET}"]', ["default-password", "array"]),
        (SECRET, ["not valid TOML"]),
    ],
)
def test_bad_line_is_named(configured, line, words):
    expect_error(configured(f'# Settings\nlog-format = "json"\n{line}\n'), "shardmq.toml, line 3", *words)


@pytest.mark.parametrize(
    "variable, value",
    [
        ("SHARDMQ_SHARDS", "many"),
        ("SHARDMQ_LISTEN", "127.0.0.1:0,"),
        ("SHARDMQ_SYNC", "never"),
        ("SHARDMQ_TLS_REQUIRE_CLIENT_CERT", "maybe"),
    ],
)
def test_bad_variable_is_named(configured, variable, value):
    expect_error(configured(**{variable: value}), f"error: {variable}: ")


def test_a_comma_too_many_is_named(configured):
    expect_error(configured(SHARDMQ_LISTEN="127.0.0.1:0,"), "an item of the list is empty", "comma")


def test_missing_file_is_named(new_server, tmp_path):
    expect_error(new_server(flags=["--config", tmp_path / "absent.toml"]), "absent.toml", "No such file")


def test_other_variables_are_ignored_and_a_near_miss_is_logged(configured):
    injected = {
        "SHARDMQ_PORT": "tcp://127.0.0.1:5672",
        "SHARDMQ_PORT_5672_TCP_ADDR": "127.0.0.1",
        "SHARDMQ_SERVICE_HOST": "127.0.0.1",
        "SHARDMQ_NAME": "/app/shardmq",
        "SHARDMQ_BIN": "shardmq",
    }
    server = configured(SHARDMQ_SHARD="3", **injected).start()
    warned = [(entry["variable"], entry["likely"]) for entry in server.log if "variable" in entry]
    assert warned == [("SHARDMQ_SHARD", "SHARDMQ_SHARDS")]


def test_help_hides_the_password():
    env = {**os.environ, "SHARDMQ_DEFAULT_PASSWORD": SECRET}
    usage = subprocess.run([BINARY, "serve", "--help"], env=env, capture_output=True, text=True, check=True).stdout
    assert "SHARDMQ_DEFAULT_PASSWORD" in usage and SECRET not in usage
