"""Calls to `corral.Client` as JSON, so that another interpreter or namespace can execute them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from corral import Client, CorralError
from tests.integration.formats.release import CHECKOUT


def execute_call(root, call):
    """Return the JSON result, or {"rejected": code}. The home `client` is a client of the hub."""
    options = {"hub": (root / "client-token").read_text()} if call["home"] == "client" else {}
    try:
        with Client(home=root / call["home"], **options) as client:
            result = getattr(client, call["method"])(*call["args"], **call["kwargs"])
    except CorralError as error:
        return {"rejected": error.code, "message": error.message}
    return json.loads(msgspec.json.encode(result))


class Driver:
    """A child process that runs this module, and executes one call for each line of its stdin."""

    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=CHECKOUT, text=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def execute(self, call):
        print(json.dumps(call), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def call(self, method, *args, home="hub", **kwargs):
        result = self.execute({"home": home, "method": method, "args": args, "kwargs": kwargs})
        assert not (isinstance(result, dict) and "rejected" in result), result
        return result


def main(root):
    os.chdir(root / "work")
    for line in sys.stdin:
        print(json.dumps(execute_call(root, json.loads(line))), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
