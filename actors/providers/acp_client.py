"""ACP's client side: the files, terminals and MCP servers that corral offers an agent."""

import signal
from collections.abc import Mapping
from typing import Annotated, Any, Literal, assert_never

import msgspec
from msgspec import Meta, Struct

from corral.actors.providers import services
from corral.actors.providers.acp_messages import AcpParams, encode_frame
from corral.protocol.api.mcp_servers import McpServer

CAPABILITIES = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}

_TERMINAL_ACTIONS: dict[str, Literal["output", "wait", "kill", "release"]] = {
    "terminal/output": "output",
    "terminal/wait_for_exit": "wait",
    "terminal/kill": "kill",
    "terminal/release": "release",
}
METHODS = ("fs/read_text_file", "fs/write_text_file", "terminal/create", *_TERMINAL_ACTIONS)
_ERROR_CODES = {"missing": -32002, "invalid": -32602, "canceled": -32800}
_INTERNAL_ERROR = -32603
_SIGNAL_NAMES = {-number.value: number.name for number in signal.Signals}

_Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=1 << 17)]
_Path = Annotated[str, Meta(pattern=r"^/[^\x00]*$", max_length=4096)]
_Count = Annotated[int, Meta(ge=0, le=1 << 53)]


class _ReadParams(Struct):
    path: _Path
    line: _Count | None
    limit: _Count | None


class _WriteParams(Struct):
    path: _Path
    content: str


class _Variable(Struct):
    name: Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
    value: _Argument


class _CreateParams(Struct):
    command: _Argument
    args: tuple[_Argument, ...] | None
    env: tuple[_Variable, ...] | None
    cwd: _Path | None
    output_byte_limit: _Count | None


def parse_service_request(method: str, params: AcpParams) -> services.Service | services.Refused:
    try:
        return _convert_service(method, msgspec.structs.asdict(params))
    except msgspec.ValidationError as error:
        return services.Refused("invalid", f"Invalid parameters; paths must be absolute. {error}")


def encode_response(request_id: object, outcome: services.ServiceResult) -> bytes:
    result: dict[str, object]
    match outcome:
        case services.Refused(reason, message):
            error = {"code": _ERROR_CODES.get(reason, _INTERNAL_ERROR), "message": message}
            return encode_frame(id=request_id, error=error)
        case services.Served():
            result = {}
        case services.FileText(content):
            result = {"content": content}
        case services.TerminalOpened(terminal):
            result = {"terminalId": f"terminal-{terminal}"}
        case services.TerminalExit():
            result = _format_exit_status(outcome)
        case services.TerminalOutput(output, truncated, exit):
            result = {"output": output, "truncated": truncated}
            if exit:
                result["exitStatus"] = _format_exit_status(exit)
        case _:
            assert_never(outcome)
    return encode_frame(id=request_id, result=result)


def format_mcp_servers(servers: Mapping[str, McpServer]) -> list[dict[str, object]]:
    return [_format_server(*entry) for entry in servers.items()]


def _convert_service(method: str, params: dict[str, Any]) -> services.Service:
    if method == "fs/read_text_file":
        read = msgspec.convert(params, _ReadParams)
        return services.ReadFile(read.path, read.line or 1, read.limit)
    if method == "fs/write_text_file":
        write = msgspec.convert(params, _WriteParams)
        return services.WriteFile(write.path, write.content)
    if method == "terminal/create":
        create = msgspec.convert(params, _CreateParams)
        variables = tuple((variable.name, variable.value) for variable in create.env or ())
        return services.OpenTerminal(
            create.command, create.args or (), variables, create.cwd, create.output_byte_limit
        )
    number = msgspec.convert(params["terminal_id"], str).removeprefix("terminal-")
    is_valid = number.isdecimal() and len(number) < 16
    return services.UseTerminal(int(number) if is_valid else 0, _TERMINAL_ACTIONS[method])


def _format_exit_status(exit: services.TerminalExit) -> dict[str, object]:
    code = exit.exit_code
    if code is not None and code < 0:
        return {"exitCode": None, "signal": _SIGNAL_NAMES.get(code, str(-code))}
    return {"exitCode": code, "signal": None}


def _format_server(name: str, server: McpServer) -> dict[str, object]:
    pairs = [{"name": key, "value": value} for key, value in (server.env or server.headers).items()]
    if server.url:
        return {"type": server.transport, "name": name, "url": server.url, "headers": pairs}
    return {"name": name, "command": server.command[0], "args": server.command[1:], "env": pairs}
