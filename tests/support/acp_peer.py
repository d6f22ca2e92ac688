"""A minimal ACP client, for testing an agent without corral."""

import json
import subprocess


class AcpPeer:
    def __init__(self, command, cwd, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=cwd, env=env, **pipes)
        self.cwd = str(cwd)
        self.session = None
        self.updates = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def open(self, session=None):
        """Initialize, then create a session or load `session`. Return the agent's capabilities."""
        initialization = self.call("initialize", protocolVersion=1, clientCapabilities={})["result"]
        session_params = {"cwd": self.cwd, "mcpServers": []}
        if session:
            assert "result" in self.call("session/load", sessionId=session, **session_params)
        self.session = session or self.call("session/new", **session_params)["result"]["sessionId"]
        return initialization["agentCapabilities"]

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def read(self):
        message = json.loads(self.process.stdout.readline())
        if message.get("method") == "session/update":
            self.updates.append(message["params"]["update"])
        return message

    def read_request_or_response(self):
        """Return the next request or response, skipping notifications."""
        while "id" not in (message := self.read()):
            pass
        return message

    def call(self, method, **params):
        self.send(id=0, method=method, params=params)
        return self.read_request_or_response()

    def start_prompt(self, prompt):
        self.updates.clear()
        params = {"sessionId": self.session, "prompt": [{"type": "text", "text": prompt}]}
        self.send(id=0, method="session/prompt", params=params)

    def prompt(self, prompt):
        self.start_prompt(prompt)
        return self.read_request_or_response()

    def cancel(self):
        self.send(method="session/cancel", params={"sessionId": self.session})

    def select_option(self, request, kind):
        (option,) = (item for item in request["params"]["options"] if item["kind"] == kind)
        outcome = {"outcome": "selected", "optionId": option["optionId"]}
        self.send(id=request["id"], result={"outcome": outcome})

    @property
    def text(self):
        chunks = (
            update for update in self.updates if update["sessionUpdate"] == "agent_message_chunk"
        )
        return "".join(chunk["content"]["text"] for chunk in chunks)
