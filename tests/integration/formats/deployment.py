"""The files of a hub, a host and their repositories, and a log of the calls made to them."""

import json
import subprocess

from tests.integration.formats.driver import execute_call
from tests.support.processes import wait_until

_CONFIG = """
limits.trace_mib = 8  # small files, so that some begin with snapshots
stop = {{interrupt_grace = "3s", terminate_grace = "150ms", kill_grace = "4s"}}
prices.priced = {{input = 2.0, output = 10.0, cache_read = 0.2, cache_write = 2.5}}
hooks.ignore = {{command = "true", on = ["unknown"]}}

[providers]
scripted.command = ["python3", "-IS", "{root}/bin/scripted_agent.py", "{root}/gates"]
claude.command = ["{root}/bin/playback", "claude"]
codex.command = ["{root}/bin/playback", "codex"]
command = {{kind = "command", command = ["{root}/bin/command-agent"]}}
wrapper = {{kind = "wrapper", command = ["{root}/bin/wrapper-agent"]}}
missing.command = ["no-such-program"]
"""
# `gate NAME` uses the files of the scripted agent's `gate` step, and appends a line for each run.
_SCRIPTS = {
    "gate": """
        echo >>"$HOME/../gates/gate-$1.reached"
        until [ -e "$HOME/../gates/gate-$1.open" ]; do sleep 0.2; done""",
    "playback": """
        cd "$HOME/../bin"
        exec python3 -IS playback_agent.py "$1.jsonl" "../gates/$1-prompts.jsonl" """,
    "command-agent": "cat; gate command; printf ' after'",
    "wrapper-agent": """
        echo relayflows-agent-cli-v1; read -r request; echo relayflows-agent-cli-v1-execute
        printf '{"protocol": "relayflows-agent-cli-v1-result", '; gate wrapper
        echo '"output": "wrapped", "usage": {"input_tokens": 7, "output_tokens": 3}}' """,
}
_CREATE_REPOSITORIES = """
git config --global user.name corral; git config --global user.email corral@example.invalid
for name in repository scripts remote; do
    git init -q --template= -b main work/$name
    (cd work/$name; echo '*.ignored' >.gitignore; echo base | tee staged modified unchanged
     git add .; git commit -qm base)
done
git init -q --template= -b main work; git -C work commit -q --allow-empty -m base
git -C work/remote update-ref refs/pull/7/head HEAD
git -C work/repository remote add origin "$PWD/work/remote"
cat >work/scripts/corral.toml <<'END'
[worktree]
setup = 'echo setup output; gate setup-$CORRAL_BRANCH'
teardown = 'echo teardown output; gate teardown-$CORRAL_BRANCH'
END
"""


class Deployment:
    def __init__(self, root):
        self.root = root
        self.calls = []
        for name in ("hub", "host", "user", "work", "gates"):
            (root / name).mkdir()
        for name in ("hub", "host"):
            (root / name / "config.toml").write_text(_CONFIG.format(root=root))
        for name, source in _SCRIPTS.items():
            (root / "bin" / name).write_text(f"#!/bin/sh\n{source}\n")
            (root / "bin" / name).chmod(0o755)
        subprocess.run(
            ["sh", "-ec", _CREATE_REPOSITORIES], cwd=root, check=True, capture_output=True
        )

    def call(self, method, *args, home="hub", **kwargs):
        call = {"home": home, "method": method, "args": args, "kwargs": kwargs}
        result = execute_call(self.root, call)
        assert not (isinstance(result, dict) and "rejected" in result), (call, result)
        return result

    def record(self, method, *args, home="hub", expected="succeeded", **kwargs):
        """Make a call that tests repeat. With `wait=False`, its result may be pending."""
        result = self.call(method, *args, home=home, **kwargs)
        if kwargs.get("wait", True) and isinstance(result, dict) and "outcome" in result:
            assert result["result"] == expected, result
        call = {"home": home, "method": method, "args": args, "kwargs": kwargs}
        self.calls.append(call | {"result": result})
        return result

    def wait_for_gate(self, name):
        wait_until((self.root / f"gates/gate-{name}.reached").exists, f"gate {name}")

    def wait_for_permission_request(self, agent):
        wait_until(lambda: self.call("show", agent)["questions"], f"a request of {agent}")

    def save_calls(self):
        lines = (json.dumps(call) + "\n" for call in self.calls)
        (self.root / "calls.jsonl").write_text("".join(lines))


def open_gate(root, name):
    (root / f"gates/gate-{name}.open").touch()
