"""Adding nodes to a running cluster, and watching what a rebalancing does to its queues."""

import threading

from operating import Operator


def grow(cluster, *ids):
    for id in ids:
        Operator(cluster).api(1).put(f"cluster/nodes/{id}", {"address": cluster.address(id)})
        cluster.add(id)
        cluster.start(id)


def spread(shares):
    return max(shares.values()) - min(shares.values())


class GroupWatcher(threading.Thread):
    """Notes the fewest voters that any queue's leader has had, and the most moves that have run at a time."""

    def __init__(self, api):
        super().__init__(daemon=True)
        self.api, self.voters, self.moves, self.failure = api, set(), {0}, None
        self._ending = threading.Event()

    def run(self):
        try:
            while not self._ending.wait(0.02):
                self.voters.update(len(queue["members"]) for queue in self.api.get("queues") if "members" in queue)
                self.moves.add(len(self.api.get("cluster")["rebalance"]["moves"]))
        except Exception as error:
            self.failure = error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self.join()
        assert not self.failure
