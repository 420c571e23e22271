"""Where the API listens: --http and --https."""

import signal
import socket

import pytest
import requests
import trustme

from management import Api
from server import ANY_PORT


def install_certificate(folder):
    """Writes a certificate from a new authority; gives the file by which to trust it."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return str(folder / "authority.pem")


def test_https_serves_the_api_and_takes_a_new_certificate(new_server, tmp_path):
    trust = install_certificate(tmp_path)
    flags = ["--https", ANY_PORT, "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    server = new_server(http="off", flags=flags).start()
    assert not server.ready.get("http")
    address = server.ready["https"]
    host, port = address.split(":")
    with socket.create_connection((host, port)):  # a handshake that never starts must hold up no other
        assert Api(f"https://{address}", verify=trust).get("whoami")["name"] == "guest"
    with pytest.raises(requests.ConnectionError):
        Api(f"http://{address}").get("whoami")

    trust = install_certificate(tmp_path)
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log(message="reloaded the TLS certificates")
    assert Api(f"https://{address}", verify=trust).status("GET", "health/checks/certificate-expiration/1/days") == 200
    assert (
        Api(f"https://{address}", verify=trust).status("GET", "health/checks/certificate-expiration/2000/years") == 503
    )


def test_https_needs_a_certificate(new_server):
    new_server(flags=["--https", ANY_PORT]).check_refusal_to_start("--tls-cert")


def test_chosen_port_that_is_taken_stops_the_start(new_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        new_server(http=address).check_refusal_to_start(address, "in use")


@pytest.mark.alone
def test_default_port_that_is_taken_is_only_a_warning(new_server):
    try:
        taken = socket.create_server(("127.0.0.1", 15672))
    except OSError:
        pytest.skip("another program has port 15672")
    with taken:
        server = new_server(http=None).start()
    assert not server.ready.get("http")
    assert any(entry["level"] == "WARN" and "15672" in str(entry) for entry in server.log)


def test_open_requests_do_not_hold_up_a_shutdown(new_server):
    server = new_server().start()
    host, port = server.ready["http"].split(":")
    with socket.create_connection((host, port)) as stalled:
        stalled.sendall(b"POST /api/definitions HTTP/1.1\r\nContent-Length: 9\r\n")
        Api(server.http_url).get("whoami")
        server.stop()
