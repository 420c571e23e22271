"""What keeps other sites from acting through a browser: the console's tokens, origins and headers."""

import pytest

from management import TAKE

pytestmark = pytest.mark.shardmq_only("RabbitMQ's console logs in by other means")

ELSEWHERE = "http://other.example"


def with_token(site, name):
    response = site.api_for(name).send("POST", "login")
    assert "Set-Cookie" not in response.headers
    api = site.api_for(None)
    api.session.headers["Authorization"] = f"Bearer {response.json()['token']}"
    return api


def test_token_stands_for_its_user_until_logout(site):
    name = site.user("management")
    first, second = with_token(site, name), with_token(site, name)
    assert first.get("whoami")["name"] == name
    assert first.status("GET", "users") == 401
    first.delete("login")
    assert [api.status("GET", "whoami") for api in (first, second)] == [401, 200]


@pytest.mark.parametrize(
    "method, body",
    [("DELETE", None), ("PUT", {"tags": ""}), ("PUT", {"tags": "management", "password": "new"})],
    ids=["deleted", "untagged", "new password"],
)
def test_token_ends_with_a_change_to_its_user(site, method, body):
    name = site.user("management")
    api = with_token(site, name)
    site.api.call(method, f"users/{name}", body)
    assert api.status("GET", "whoami") == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": ELSEWHERE},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": ELSEWHERE, "Content-Type": "text/plain"},
    ],
    ids=str,
)
def test_change_from_another_origin_is_refused_despite_a_login(site, headers):
    site.fill([site.queue(name="q")], 1)
    for method, path, body in [
        ("POST", "queues/{v}/q/get", TAKE),
        ("POST", "definitions", {}),
        ("POST", "login", None),
        ("PUT", "queues/{v}/new", {}),
        ("DELETE", "queues/{v}/q", None),
    ]:
        site.api.refused(403, method, path, body, headers=headers)
    assert site.ready("q") == 1


def test_change_from_the_same_origin_passes(site):
    for headers in {"Origin": site.http_url}, {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}:
        site.api.call("PUT", "queues/{v}/q", {}, headers=headers)


def test_other_origins_may_not_read(site):
    for method in "GET", "OPTIONS":
        response = site.api.send(method, "overview", headers={"Origin": ELSEWHERE})
        assert "Access-Control-Allow-Origin" not in response.headers


def test_only_a_request_that_is_not_the_consoles_gets_a_challenge(site):
    api = site.api_for(None)
    assert api.send("GET", "whoami").headers["WWW-Authenticate"].startswith("Basic ")
    assert "WWW-Authenticate" not in api.send("GET", "whoami", headers={"X-Requested-With": "fetch"}).headers


def test_answers_cannot_be_taken_for_a_page(site):
    for path in "overview", "queues/{v}/%3Cb%3E":
        headers = site.api.send("GET", path).headers
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("application/json", "nosniff")


def test_console_needs_no_login_and_may_not_be_framed(site):
    response = site.api_for(None).send("GET", "/")
    assert (response.status_code, response.headers["Content-Type"].split(";")[0]) == (200, "text/html")
    assert {"default-src 'self'", "frame-ancestors 'none'"} < set(
        response.headers["Content-Security-Policy"].split("; ")
    )


@pytest.mark.parametrize("name", ["none.js", "..%2Fmod.rs", "..%2F..%2F..%2FCargo.toml"])
def test_only_the_consoles_own_files_are_served(site, name):
    assert site.api_for(None).status("GET", f"/console/{name}") == 404
