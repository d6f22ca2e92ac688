"""A minimal MCP client, which can leave a call pending, cancel it or repeat it."""

import json
import subprocess
from itertools import count
from typing import Any

from corral.protocol.api.version import RELEASE


class McpClient:
    def __init__(self, process: Any) -> None:
        self.process = process
        self.notifications: list[Any] = []
        self._ids = count(1)
        self._responses: dict[int, Any] = {}
        params: dict[str, object] = {"protocolVersion": "2025-06-18", "capabilities": {}}
        params["clientInfo"] = {"name": "tests", "version": "1"}
        initialization = self.wait_for_response(self.send_request("initialize", **params))["result"]
        assert initialization["serverInfo"] == {"name": "corral", "version": RELEASE}
        self.notify("initialized")

    def send_request(self, method: str, **params: object) -> int:
        self._write(id=(request_id := next(self._ids)), method=method, params=params)
        return request_id

    def notify(self, name: str, **params: object) -> None:
        self._write(method=f"notifications/{name}", params=params)

    def wait_for_response(self, request_id: int) -> Any:
        while request_id not in self._responses:
            frame = json.loads(self.process.stdout.readline())
            if "id" in frame:
                self._responses[frame["id"]] = frame
            else:
                self.notifications.append(frame["params"])
        return self._responses.pop(request_id)

    def start_call(self, tool: str, **arguments: object) -> int:
        return self.send_request(
            "tools/call", name=tool, arguments=arguments, _meta={"progressToken": 1}
        )

    def wait_for_result(self, request_id: int) -> Any:
        result = self.wait_for_response(request_id)["result"]
        value = json.loads(result["content"][0]["text"])
        assert (result["structuredContent"], result["isError"]) == (value, "error" in value)
        return value

    def call(self, tool: str, **arguments: object) -> Any:
        return self.wait_for_result(self.start_call(tool, **arguments))

    def spawn(self, *tasks: object, **arguments: object) -> Any:
        task_objects = [{"prompt": task} if isinstance(task, str) else task for task in tasks]
        result = self.call("spawn_agents", tasks=task_objects, **arguments)
        return result.get("agents") or result["error"]

    def _write(self, **fields: object) -> None:
        print(json.dumps({"jsonrpc": "2.0", **fields}), file=self.process.stdin, flush=True)


def start_offered_server(agent_id: str, home: Any, scripted: Any) -> McpClient:
    """Start the MCP server that corral passed to the agent `agent_id`, and connect to it."""
    servers = (
        server
        for message in scripted.read_messages("session/new")
        for server in message["params"]["mcpServers"]
    )
    (server,) = (server for server in servers if f"--agent={agent_id}" in server["args"])
    original_command, home.command = home.command, [server["command"]]
    process = home.spawn(
        *server["args"], env={"CORRAL_HOME": ""}, stdin=subprocess.PIPE, stderr=None
    )
    home.command = original_command
    return McpClient(process)
