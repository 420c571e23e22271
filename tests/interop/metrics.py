"""A page of Prometheus metrics, as prometheus_client reads it."""

from prometheus_client.parser import text_string_to_metric_families

from management import Api


class Scrape:
    def __init__(self, source, path="/metrics", **query):
        """`source` is a site or a server."""
        response = Api(source.http_url, None).send("GET", path, **query)
        assert response.status_code == 200
        self.content_type = response.headers["Content-Type"]
        self.families = list(text_string_to_metric_families(response.content.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def named(self, name):
        return [sample for sample in self.samples if sample.name == name]

    def total(self, name, **labels):
        values = [sample.value for sample in self.named(f"rabbitmq_{name}") if labels.items() <= sample.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    def check(self, **totals):
        assert {name: self.total(name) for name in totals} == totals
