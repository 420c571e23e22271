"""Patterns are read as RabbitMQ's PCRE reads them, within limits, and those of the first release keep their meaning."""

import pytest

from accounts import definitions_flags
from management import EVERYTHING, names
from operating import Operator

NAMES = ["eu-west.jobs", "eu-west:jobs", "abab", "é", r"CORP\Carl"]
LIMIT = {"max-length": 1}


def reached_by(site, pattern):
    site.policy(LIMIT, pattern=pattern, apply_to="queues")
    return {name for name in NAMES if site.api.get("queues/{v}", name=name, page=1)["items"][0].get("policy")}


def expect_reach(site, expected):
    for name in NAMES:
        site.queue(name=name)
    for pattern, reached in expected.items():
        site.settled(lambda: reached_by(site, pattern) == reached)  # noqa: B023


def test_patterns_are_read_as_pcre_reads_them(site):
    expected = {
        r"^[\w-.]{5,}$": {"eu-west.jobs"},
        r"^[\d-:a-z-]+[\s-.]*s$": {"eu-west:jobs"},
        r"^\Qeu-west.jobs\E$": {"eu-west.jobs"},
        r"^(ab)(?1)\z": {"abab"},
        r"^(?|(a)|(b))b\1b": {"abab"},
        r"^CORP\\Carl$": {r"CORP\Carl"},
    }
    expect_reach(site, expected)


@pytest.mark.shardmq_only("the first release read these in its own way")
def test_patterns_of_the_first_release_keep_their_meaning(site):
    expected = {
        r"^\w$": {"é"},
        r"^\u{e9}$": {"é"},
        r"^[a-z&&[^e]]": {"abab"},
        r"^[[a-b][x-z]]+$": {"abab"},
        r"\<Carl\>": {r"CORP\Carl"},
        r"^\h+$": {"abab"},
    }
    expect_reach(site, expected)


@pytest.mark.shardmq_only("RabbitMQ has no such limits")
@pytest.mark.parametrize(
    "pattern, cause",
    [
        ("(*LIMIT_MATCH=4000000000)a", "limits of its own"),
        (r"\c\\C", "single bytes"),
        ("((?=a)){4000000000}", "repeats"),
        ("(((?=a)){1000}){1000}", "repeats"),
        ("(a", "missing closing parenthesis"),
        (r"[a-\d]", "invalid range"),
    ],
)
def test_a_pattern_that_is_invalid_or_unbounded_is_refused_everywhere(site, pattern, cause):
    api = site.api
    api.refused(400, "GET", "exchanges", None, cause, name=pattern, use_regex="true")
    api.refused(400, "PUT", "policies/{v}/p", {"pattern": pattern, "definition": LIMIT}, cause)
    api.refused(400, "PUT", "permissions/{v}/guest", {**EVERYTHING, "write": pattern}, cause)
    api.refused(400, "PUT", "topic-permissions/{v}/guest", {"exchange": "x", "write": "", "read": pattern}, cause)
    assert api.get("exchanges/{v}", name=r"^(?!x)(\w{3}\.){1,2}topic", use_regex="true")[0]["name"] == "amq.topic"


@pytest.mark.shardmq_only("a matcher without a limit would never finish")
@pytest.mark.parametrize("pattern", [r"^(a|aa|a+)+(?=b)", r"((?=a))((?1)(?1))((?2)(?2))(a*)*(?3)\d", r"(a?(?1)?)+\d"])
def test_a_name_that_needs_too_many_steps_does_not_match(site, pattern):
    site.queue(name="a" * 255)
    assert names(site.api.get("queues/{v}", name=pattern, use_regex="true", page=1)["items"]) == []


def test_a_plain_pattern_matches_however_much_it_backtracks(site):
    name = site.queue(name="orders.eu." + "x" * 100)
    teams = "|".join(f"team{number}" for number in range(500))
    for pattern in ".*.*.*orders.*", f"^.*({teams}|orders)[.]":
        assert names(site.api.get("queues/{v}", name=pattern, use_regex="true", page=1)["items"]) == [name]
        site.wire_as(site.user(permissions={"read": pattern})).consume(name)


def test_a_new_cluster_starts_with_a_pattern_that_needs_the_new_level(new_cluster, tmp_path):
    policy = {"vhost": "/", "name": "p", "pattern": r"^\Qa.b\E$", "definition": LIMIT}
    operator = Operator(new_cluster(flags=definitions_flags(tmp_path, {"policies": [policy]})).start())
    operator.expect(2, "policies/%2F/p", pattern=policy["pattern"])
