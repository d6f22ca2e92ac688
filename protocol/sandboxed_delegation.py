"""How a sandboxed agent reaches `corral mcp`, which runs outside its sandbox.

The server starts in the daemon's environment, because the caller's may name programs or modules
that the agent can write. The caller's variables, which its children need, travel under prefixes.
"""

SOCKET_NAME = "corral-delegation"  # an abstract socket, so it belongs to the network namespace
INTERPRETER_PATH, RELAY_PATH = "/.corral/python", "/.corral/relay.py"  # inside the sandbox
RELAY_COMMAND = (INTERPRETER_PATH, "-I", "-S", RELAY_PATH, SOCKET_NAME)
INHERITED_PREFIX = "CORRAL_INHERITED_"
ADDED_PREFIX = "CORRAL_ADDED_"  # for those of `--env`
