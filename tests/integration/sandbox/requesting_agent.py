"""An ACP agent that sends the requests in its prompt, and answers with a list of their results.

A prompt is a JSON list of [NAME, ARGUMENTS]. NAME is "sh", "terminal", "tool" or an ACP method.
"""

import json
import os
import subprocess
import sys
from functools import cache

mcp_servers, session_id = [], os.urandom(8).hex()


def send_message(stream, **fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), file=stream, flush=True)


def call_peer(writer, reader, method, params):
    send_message(writer, id="request", method=method, params=params)
    response = next(message for message in map(json.loads, reader) if "method" not in message)
    return response.get("result", response.get("error"))


def call_client(method, **params):
    return call_peer(sys.stdout, sys.stdin, method, {"sessionId": session_id, **params})


@cache
def connect_server():
    argv = [mcp_servers[0]["command"], *mcp_servers[0]["args"]]
    server = subprocess.Popen(argv, env={}, stdin=-1, stdout=-1, text=True)
    params = {"protocolVersion": "2025-06-18", "capabilities": {}}
    params["clientInfo"] = {"name": "tests", "version": "1"}
    call_peer(server.stdin, server.stdout, "initialize", params)
    send_message(server.stdin, method="notifications/initialized")
    return server


def run_step(name, arguments):
    if name == "sh":
        pipes = {"stdin": subprocess.DEVNULL, "stdout": -1, "stderr": subprocess.STDOUT}
        return subprocess.run(["sh", "-c", arguments], text=True, check=False, **pipes).stdout
    if name == "terminal":
        terminal = call_client("terminal/create", **arguments)
        assert "terminalId" in terminal, terminal
        call_client("terminal/wait_for_exit", **terminal)
        return call_client("terminal/output", **terminal)["output"]
    if name == "tool":
        server = connect_server()
        return call_peer(server.stdin, server.stdout, "tools/call", arguments)["structuredContent"]
    return call_client(name, **arguments)


for request in map(json.loads, sys.stdin):
    method, params = request.get("method"), request.get("params")
    if method == "initialize":
        result = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
    elif method == "session/prompt":
        results = [run_step(*step) for step in json.loads(params["prompt"][0]["text"])]
        content = {"type": "text", "text": json.dumps(results)}
        update = {"sessionUpdate": "agent_message_chunk", "content": content}
        send_message(
            sys.stdout, method="session/update", params={"sessionId": session_id, "update": update}
        )
        result = {"stopReason": "end_turn"}
    elif method in ("session/new", "session/load"):
        session_id = params.get("sessionId", session_id)
        mcp_servers, result = params["mcpServers"], {"sessionId": session_id}
    else:
        continue
    send_message(sys.stdout, id=request["id"], result=result)
