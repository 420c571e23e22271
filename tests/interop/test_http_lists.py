"""Paging, sorting, filtering and choosing columns."""

import pytest

from management import SHARDS, names, pick

DEPTHS = {"apple": 2, "Avocado": 10, "banana": 0, "cherry": 9, "date.a": 1}
BY_NAME = sorted(DEPTHS)
VHOSTS = pytest.param("vhosts", marks=pytest.mark.shardmq_only("RabbitMQ answers this with a 500"))


@pytest.fixture
def api(site):
    for name, depth in DEPTHS.items():
        site.queue({"x-max-length": 100 - depth}, name=name)
        for _ in range(depth):
            site.publish("", name, b"m")
    return site.api


def test_pages_cover_the_list_once(api):
    pages = [api.get("queues/{v}", page=page, page_size=2) for page in (1, 2, 3)]
    assert [name for page in pages for name in names(page["items"])] == BY_NAME
    del pages[2]["items"]
    assert pages[2] == dict(page=3, page_size=2, page_count=3, item_count=1, filtered_count=5, total_count=5)
    assert api.get("queues/{v}", page=1)["page_size"] == 100
    assert names(api.get("queues/{v}")) == BY_NAME


@pytest.mark.parametrize(
    "query",
    [{"page": 2}, {"page": 0}, {"page": "x"}, {"page": 1, "page_size": 501}, {"page": 1, "page_size": 0}]
    + [{"page": 2**63}, {"page": 1, "name": "(", "use_regex": "true"}],
    ids=str,
)
def test_bad_paging_is_refused(api, query):
    api.refused(400, "GET", "queues/{v}", **query)


@pytest.mark.parametrize(
    "name, use_regex, expected",
    [
        ("AN", "false", ["banana"]),
        (".a", "false", ["date.a"]),
        ("^a", "true", ["Avocado", "apple"]),
        ("^(?!a|d).*a$", "true", ["banana"]),
        ("", "false", BY_NAME),
        ("none", "false", []),
    ],
)
def test_name_filters_without_regard_to_case(api, name, use_regex, expected):
    page = api.get("queues/{v}", page=1, name=name, use_regex=use_regex)
    assert names(page["items"]) == expected
    assert pick(page, "filtered_count", "total_count", "page_count") == (len(expected), 5, min(len(expected), 1))


def test_sorting_is_by_value_and_comes_before_paging(site, api):
    by_depth = sorted(DEPTHS, key=DEPTHS.get)
    site.settled(lambda: names(api.get("queues/{v}", sort="messages")) == by_depth)
    top = api.get("queues/{v}", sort="messages", sort_reverse="true", page=1, page_size=2)
    assert names(top["items"]) == ["Avocado", "cherry"]
    assert names(api.get("queues/{v}", sort="arguments.x-max-length")) == by_depth[::-1]
    assert names(api.get("queues/{v}", sort="name", sort_reverse="true")) == BY_NAME[::-1]
    assert sorted(names(api.get("queues/{v}", sort="no.such.field"))) == BY_NAME


def test_columns_choose_fields_of_lists_pages_and_single_objects(site, api):
    columns, expected = "name,message_stats.publish,unheard_of", {"name": "Avocado", "message_stats": {"publish": 10}}
    site.settled(lambda: api.get("queues/{v}", columns=columns)[0] == expected)
    assert api.get("queues/{v}", columns=columns, page=1)["items"][0] == expected
    assert api.get("queues/{v}/Avocado", columns=columns) == expected


@pytest.mark.parametrize("path", ["queues", "exchanges", "connections", "channels", "users", VHOSTS])
def test_other_lists_are_paged_too(site, api, path):
    site.settled(lambda: api.get(path))
    page = api.get(path, page=1, page_size=1)
    assert names(page["items"]) == names(api.get(path, page=1)["items"])[:1]
    assert page["page_count"] == page["total_count"]


def test_request_of_keda(site, api):
    def scaled():
        query = {"page": 1, "use_regex": "true", "pagination": "false", "name": "^(apple|cherry)$", "page_size": 100}
        page = api.get("queues/{v}", **query)
        depths = [pick(item, "messages", "messages_ready", "messages_unacknowledged") for item in page["items"]]
        return depths == [(2, 1, 1), (9, 9, 0)] and "deliver_get" in page["items"][0].get("message_stats", {}) and page

    site.get("apple", auto_ack=False)
    page = site.settled(scaled)
    assert page["page_count"] == 1
    stats = page["items"][0]["message_stats"]
    assert stats["publish_details"]["rate"] >= 0 and stats["deliver_get_details"]["rate"] >= 0


@pytest.mark.shardmq_only("RabbitMQ has no shards")
def test_shard_filter_splits_the_queues(site):
    queues = site.queues() + site.queues()
    parts = [site.api.get("queues/{v}", shard=shard) for shard in range(SHARDS)]
    assert [{queue["shard"] for queue in part} for part in parts] == [{shard} for shard in range(SHARDS)]
    assert sorted(name for part in parts for name in names(part)) == sorted(queues)
