"""Made data.tar.gz, with a shardmq that wrote format version 2, and definitions.json, which is what it exported.

After tests/interop/run has built the binary and installed pika:

    PYTHONPATH=tests/interop target/interop-venv/bin/python -B tests/formats/2/make.py
"""

import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from accounts import SAMPLE, Logins
from server import Server


def request(server, method, path, body=None):
    call = urllib.request.Request(f"{server.http_url}/api/{path}", body and json.dumps(body).encode(), method=method)
    call.add_header("Authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as answer:
        return json.loads(answer.read() or "null")


here = Path(__file__).parent
with tempfile.TemporaryDirectory() as folder:
    server = Server(folder, shards=1, flags=["--definitions", SAMPLE]).start()
    try:
        request(server, "DELETE", "vhosts/%2F")
        request(server, "PUT", "users/added", {"password": "secret-of-added", "tags": "monitoring"})
        with Logins(server.url) as logins:
            logins.channel("guest", "analytics/eu").basic_publish("", "dead-letters", b"stored")
        (here / "definitions.json").write_text(json.dumps(request(server, "GET", "definitions")) + "\n")
    finally:
        server.stop()
    archive = here / "data.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "--numeric-owner", "-czf", archive, "-C", folder, "."], check=True)
