"""The Celery application of `test_celery.py`; a worker loads it as `celery_tasks:worker_app`."""

import json
import os
import time
from pathlib import Path

from celery import Celery
from kombu import Exchange, Queue


def make_app(url, queue, kind):
    """An application whose tasks go through one queue and a topic exchange of the same name."""
    # RabbitMQ's quorum queues refuse x-max-priority, and know a normal and a high priority without it.
    arguments = {"x-queue-type": "quorum"} if kind == "quorum" else {"x-max-priority": 10}
    app = Celery("interop", broker=url, backend="rpc://", set_as_current=False)
    app.conf.update(
        task_queues=[Queue(queue, Exchange(queue, "topic"), routing_key=queue, queue_arguments=arguments)],
        task_default_queue=queue,
        task_default_exchange=queue,
        task_default_exchange_type="topic",
        task_default_routing_key=queue,
        task_acks_late=True,
        broker_transport_options={"confirm_publish": True},
        worker_prefetch_multiplier=2,  # a task that waits for its countdown in the worker takes up one
        control_exchange=queue,
    )

    @app.task(name="echo", shared=False)
    def echo(value):
        return value

    @app.task(name="fail", shared=False)
    def fail(text):
        raise ValueError(text)

    @app.task(name="clock", shared=False)
    def clock():
        return time.time()

    @app.task(name="flaky", bind=True, shared=False)
    def flaky(task, countdowns):
        if task.request.retries < len(countdowns):
            raise task.retry(countdown=countdowns[task.request.retries])
        return task.request.retries

    @app.task(name="hold", bind=True, shared=False)
    def hold(task, folder):
        """Makes the file `started` and runs until there is a file `release`."""
        Path(folder, "started").touch()
        deadline = time.monotonic() + 60
        while not Path(folder, "release").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"redelivered": task.request.delivery_info["redelivered"]}

    return app


if settings := os.environ.get("WORKER_SETTINGS"):
    worker_app = make_app(**json.loads(settings))
