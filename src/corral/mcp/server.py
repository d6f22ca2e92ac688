"""Serves the tools over stdio, with the MCP SDK."""

from itertools import count
from typing import Any

import msgspec
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext

from corral.client import arguments
from corral.mcp import tools
from corral.mcp.delegation import Delegation
from corral.protocol.api.errors import CorralError
from corral.protocol.api.version import RELEASE


async def serve_stdio(delegation: Delegation) -> None:
    """Serve until stdin closes. Children then continue, under their parent and its limits."""

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[_describe_tool(*entry) for entry in tools.TOOLS.items()]
        )

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in tools.TOOLS:
            message = f"There is no tool {params.name!r}. Use one of {', '.join(tools.TOOLS)}."
            raise MCPError(types.INVALID_PARAMS, message)
        progress_counter = count(1)

        async def on_progress(message: str) -> None:
            await context.session.report_progress(next(progress_counter), message=message)

        try:
            call = _parse_arguments(params.name, params.arguments or {})
            return _build_result(await delegation.call_tool(call, on_progress), is_error=False)
        except CorralError as error:
            return _build_result({"error": error.problem}, is_error=True)

    server = Server(
        "corral",
        version=RELEASE,
        instructions=tools.INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def _describe_tool(name: str, arguments_type: type[tools.ToolArguments]) -> types.Tool:
    return types.Tool(
        name=name,
        description=tools.get_description(arguments_type),
        input_schema=tools.build_schema(arguments_type),
        annotations=types.ToolAnnotations(
            read_only_hint=arguments_type in tools.READ_ONLY_TOOLS, idempotent_hint=True
        ),
    )


def _parse_arguments(name: str, raw_arguments: dict[str, Any]) -> tools.ToolArguments:
    try:
        return msgspec.convert(raw_arguments, tools.TOOLS[name])
    except msgspec.ValidationError as error:
        raise arguments.make_invalid_error(f"arguments for {name}", error) from None


def _build_result(value: object, is_error: bool) -> types.CallToolResult:
    text = types.TextContent(type="text", text=msgspec.json.encode(value).decode())
    return types.CallToolResult(
        content=[text], structured_content=msgspec.to_builtins(value), is_error=is_error
    )
