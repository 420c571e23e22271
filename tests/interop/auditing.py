"""Reads the audit log and the event exchange."""

from waiting import until

EVENTS = "amq.rabbitmq.event"


def logged(server, event, **fields):
    """Waits for an audit line; gives it."""
    return server.wait_for_log(message="audit", event=event, **fields)


def lines(server, event, **fields):
    wanted = {"message": "audit", "event": event, **fields}
    return [entry for entry in server.log if wanted.items() <= entry.items()]


class Subscriber:
    """A durable queue that is bound to the event exchange. `broker` must be in the default vhost."""

    def __init__(self, broker, *keys):
        self.broker, self.queue, self.seen = broker, broker.queue(), []
        for key in keys or ["#"]:
            broker.ch.queue_bind(self.queue, EVENTS, key)

    def all(self, key, **headers):
        """Gives the headers of each such event that has arrived so far."""
        self.seen += self.broker.messages(self.queue)
        events = ((method.routing_key, properties.headers) for method, properties, _ in self.seen)
        return [found for own_key, found in events if own_key == key and headers.items() <= found.items()]

    def one(self, key, **headers):
        """Waits for such an event, and checks that no second one has arrived; gives its headers."""
        try:
            (found,) = until(lambda: self.all(key, **headers))
        except AssertionError:
            raise AssertionError(f"no {key} with {headers} among {self.all(key)}") from None
        return found
