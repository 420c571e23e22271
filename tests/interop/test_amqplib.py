"""Node's amqplib: runs each case of `node/cases.js` in a process of its own."""

import re
import subprocess
from pathlib import Path

import pytest

from conftest import AMQP_URL

SCRIPT = Path(__file__).parent / "node/cases.js"
CASES = re.findall(r"^  async (\w+)\(", SCRIPT.read_text(), re.MULTILINE)
assert CASES


@pytest.mark.time_limit(20)
@pytest.mark.parametrize("case", CASES)
def test_amqplib(broker, case):
    names = [broker.name(), broker.name(), broker.name("exchange"), broker.name("exchange")]
    command = ["node", SCRIPT, case, AMQP_URL or broker.server.url, *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
