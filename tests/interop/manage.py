"""Running the management commands: through pipes, at a terminal, and against a stand-in for the API."""

import contextlib
import http.server
import json
import os
import pty
import select
import subprocess
import termios
import threading
from urllib.parse import urlsplit

from server import BINARY
from waiting import until


class Commands:
    """Runs `shardmq` with SHARDMQ_API_URL set to this address."""

    def __init__(self, url):
        self.address = urlsplit(url).netloc.rpartition("@")[2]
        self.env = {"PATH": os.environ["PATH"], "SHARDMQ_API_URL": f"http://{self.address}"}

    def run(self, *arguments, status=0, stdin="", stdout=subprocess.PIPE):
        result = subprocess.run(
            [BINARY, *arguments], env=self.env, input=stdin, stdout=stdout, stderr=subprocess.PIPE, encoding="utf-8"
        )
        assert result.returncode == status, result.stderr
        return result

    def __call__(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.stderr == ""
        return result.stdout

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def fails(self, *arguments, saying, status=1, **options):
        result = self.run(*arguments, status=status, **options)
        for words in saying:
            assert words in result.stderr
        return result

    def table(self, *arguments):
        """The rows, by heading. Cells must hold no two spaces in a row."""
        headings, *rows = (
            [cell.strip() for cell in line.split("  ") if cell] for line in self(*arguments).splitlines()
        )
        return [dict(zip(headings, row, strict=True)) for row in rows]

    @contextlib.contextmanager
    def at_terminal(self, *arguments):
        ours, theirs = pty.openpty()
        command = ["setsid", "--ctty", "--wait", BINARY, *arguments]
        with subprocess.Popen(command, env=self.env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            try:
                yield Terminal(ours, process)
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.shown = fd, process, b""

    def screen(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.shown += os.read(self.fd, 4096)
        return self.shown.decode(errors="replace")

    def expect(self, text):
        until(lambda: text in self.screen())

    def answer(self, prompt, line):
        self.expect(prompt)
        os.write(self.fd, f"{line}\n".encode())

    def answer_secretly(self, prompt, line):
        self.expect(prompt)
        until(lambda: not termios.tcgetattr(self.fd)[3] & termios.ECHO)
        self.answer(prompt, line)

    def status(self):
        return self.process.wait()


@contextlib.contextmanager
def stand_in(answer, bodies=None):
    """An HTTP server that replies with `answer(method, path)`: a status and JSON. Gives its URL and the requests.

    The body of each request is added to `bodies`.
    """
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self):
            received = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if bodies is not None:
                bodies.append(received)
            requests.append((self.command, self.path))
            status, body = answer(self.command, self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = do_CONNECT = reply

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
