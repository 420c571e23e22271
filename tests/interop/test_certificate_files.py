"""Version 1 certificates and encrypted keys. Each either works, or the error has a command that the case runs."""

import re
import socket
import ssl
import subprocess

import pytest
from cryptography import x509

from accounts import definitions_flags, permission, user
from manage import Commands
from waiting import WAIT_S
from wire import PROTOCOL_HEADER

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
PASSPHRASE = "a passphrase"


class Files:
    """A folder whose name a shell would split, with an authority in it."""

    def __init__(self, parent):
        self.folder = parent / "the broker's files"
        self.folder.mkdir()
        self.authority = self.folder / "CA.pem"
        self.run(f"openssl req -x509 {NEW_KEY} -keyout CA-KEY.pem -subj /CN=authority -out CA.pem")

    def run(self, command, typed=""):
        """Without a terminal, openssl reads a passphrase from standard input."""
        options = {"capture_output": True, "text": True, "timeout": 30, "start_new_session": True}
        result = subprocess.run(command, shell=True, cwd=self.folder, input=typed, **options)
        assert result.returncode == 0, result.stderr

    def issue_version_1(self, name):
        """Gives the certificate and its key, which is KEY.pem until the next one is issued."""
        request = f"openssl req -new {NEW_KEY} -keyout KEY.pem -subj /CN={name}"
        self.run(f"{request} | openssl x509 -req -CA CA.pem -CAkey CA-KEY.pem -out {name}.pem; cp KEY.pem {name}.key")
        certificate = self.folder / f"{name}.pem"
        if x509.load_pem_x509_certificate(certificate.read_bytes()).version != x509.Version.v1:
            pytest.skip("this openssl issues no version 1 certificates")
        return certificate, self.folder / f"{name}.key"

    def encrypt(self, key, options="-aes256"):
        self.run(
            f"openssl pkey -in {key.name} {options} -passout 'pass:{PASSPHRASE}' -out locked && mv locked {key.name}"
        )

    def decrypt_as_told(self, error, key):
        assert "it is encrypted" in error
        self.run(re.search("`(openssl .*)`", error)[1], typed=f"{PASSPHRASE}\n")
        return key.with_name(f"{key.name}.plain")

    def reissue_as_told(self, error, certificate, name):
        command = re.search("`(openssl .*)`", error)[1]
        self.run(command.replace("DNS:NAME", f"IP:{name}" if name[0].isdigit() else "DNS:NAME").replace("NAME", name))
        (self.folder / "NEW.pem").replace(certificate)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def with_tls(certificate, key):
    return ["--tls-listen", "127.0.0.1:0", "--https", "127.0.0.1:0", "--tls-cert", certificate, "--tls-key", key]


def greet(server, files, client=None):
    """Gives the first bytes of the broker's answer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(files.authority)
    if client:
        context.load_cert_chain(*client)
    with socket.create_connection(("127.0.0.1", int(port_of(server, "tls_listen"))), WAIT_S) as plain:
        with context.wrap_socket(plain, server_hostname="localhost") as sock:
            sock.sendall(PROTOCOL_HEADER)
            return sock.recv(4096)


def port_of(server, listener):
    return server.ready[listener].rpartition(":")[2]


def test_the_broker_presents_a_version_1_certificate_and_its_commands_say_how_to_replace_it(new_server, files):
    _, other_key = files.issue_version_1("other")
    certificate, key = files.issue_version_1("localhost")
    new_server(flags=with_tls(certificate, other_key)).check_refusal_to_start("for another key")
    server = new_server(flags=with_tls(certificate, key)).start()
    assert b"PLAIN" in greet(server, files)
    [warning] = [entry for entry in server.log if "version 1" in entry["message"]]

    def commands():
        yield "queues", "--url", f"https://localhost:{port_of(server, 'https')}", "--ca-file", files.authority
        url = f"amqps://localhost:{port_of(server, 'tls_listen')}?cacertfile={files.authority}"
        yield "publish", "--declare", "q", "body", "--url", url

    shardmq = Commands(server.http_url)
    for advice in warning["help"], *(shardmq.run(*command, status=1).stderr for command in commands()):
        files.reissue_as_told(advice, certificate, "localhost")
        assert "version 1" not in server.restart().output
        for command in commands():
            shardmq.run(*command)


@pytest.mark.parametrize("options", ["-aes256", "-aes256 -traditional"], ids=["pkcs8", "traditional"])
def test_an_encrypted_key_of_the_broker(new_server, files, options):
    certificate, key = files.issue_version_1("localhost")
    files.encrypt(key, options)
    server = new_server(flags=with_tls(certificate, key))
    server.check_refusal_to_start(str(key))
    server.flags = with_tls(certificate, files.decrypt_as_told(server.output, key))
    assert b"PLAIN" in greet(server.start(), files)


def test_the_files_of_a_client_under_a_version_1_authority(new_server, files, tmp_path):
    files.run("openssl req -new -key CA-KEY.pem -subj /CN=authority | openssl x509 -req -key CA-KEY.pem -out CA.pem")
    own = files.issue_version_1("localhost")
    users = {"users": [user("guest"), user("device")], "permissions": [permission("guest", "/")]}
    flags = [*with_tls(*own), "--tls-client-ca", files.authority, "--tls-require-client-cert"]
    server = new_server(flags=[*flags, *definitions_flags(tmp_path, users)]).start()
    files.reissue_as_told(next(entry["help"] for entry in server.log if "help" in entry), own[0], "localhost")
    server.restart()

    certificate, key = files.issue_version_1("device")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        greet(server, files, (certificate, key))
    logged = server.wait_for_log(message="closing connection")["cause"]

    def publish(key, status):
        query = f"cacertfile={files.authority}&certfile={certificate}&keyfile={key}"
        url = f"amqps://localhost:{port_of(server, 'tls_listen')}?{query}"
        return Commands(server.http_url).run("publish", "--declare", "q", "body", "--url", url, status=status).stderr

    for advice in logged, publish(key, status=1):
        assert "version 1" in advice
        files.reissue_as_told(advice, certificate, "device")
        assert b"EXTERNAL" in greet(server, files, (certificate, key))
    key = files.folder / "KEY.pem"
    files.encrypt(key)
    publish(files.decrypt_as_told(publish(key, status=1), key), status=0)


def test_the_files_of_a_cluster(new_cluster, files):
    cluster = new_cluster(2, shards=[1])
    certificate, key = files.issue_version_1(cluster.host)
    files.encrypt(key)

    def use(key):
        for node in cluster:
            node.flags = (
                "--cluster-tls-cert",
                certificate,
                "--cluster-tls-key",
                key,
                "--cluster-tls-ca",
                files.authority,
            )

    use(key)
    cluster[1].check_refusal_to_start()
    use(files.decrypt_as_told(cluster[1].output, key))
    cluster[1].check_refusal_to_start("version 1", str(certificate))
    files.reissue_as_told(cluster[1].output, certificate, cluster.host)
    assert cluster.start()[1].links() == {2}
