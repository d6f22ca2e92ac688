"""An agent on the official ACP SDK, which checks every message against the protocol's schema.

A prompt is the body of an async function. It has `say`, `ask`, `terminal`, `attempt`, `update`,
`client`, `session`, `seen` and the names of `acp.schema`. Its return value is sent as JSON.
"""

import asyncio
import json
import os
import textwrap

import acp
from acp import schema


def dump_model(value):
    return value.model_dump(mode="json", by_alias=True, exclude_none=True)


def build_select_option(name, category, values):
    options = [schema.SessionConfigSelectOption(value=value, name=value) for value in values]
    return schema.SessionConfigOptionSelect(
        type="select",
        id=name,
        name=name,
        category=category,
        current_value=values[0],
        options=options,
    )


class Agent:
    def __init__(self):
        self.seen = {}
        self.turn = None
        self.options = [
            build_select_option("engine", "model", ["small", "large"]),
            build_select_option("effort", "thought_level", ["low", "high"]),
        ]

    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, client_capabilities=None, **_):
        self.seen["capabilities"] = dump_model(client_capabilities)
        capabilities = schema.AgentCapabilities(
            mcp_capabilities=schema.McpCapabilities(http=True),
            session_capabilities=schema.SessionCapabilities(resume={}),
        )
        return acp.InitializeResponse(protocol_version=1, agent_capabilities=capabilities)

    async def authenticate(self, method_id, **_):
        self.seen["login"] = method_id

    async def new_session(self, cwd, mcp_servers=None, **_):
        if "NEEDS_LOGIN" in os.environ and "login" not in self.seen:
            raise acp.RequestError.auth_required()
        self.seen["servers"] = [dump_model(server) for server in mcp_servers]
        return acp.NewSessionResponse(session_id="first", config_options=self.options)

    async def resume_session(self, session_id, **_):
        self.seen["resumed"] = session_id
        return schema.ResumeSessionResponse()

    async def set_session_mode(self, mode_id, **_):
        self.seen["mode"] = mode_id

    async def set_config_option(self, config_id, value, **_):
        (option,) = (option for option in self.options if option.id == config_id)
        if value not in [offered.value for offered in option.options]:
            raise acp.RequestError.invalid_params({"message": f"There is no {value}"})
        self.seen[config_id] = option.current_value = value
        return acp.SetSessionConfigOptionResponse(config_options=self.options)

    async def cancel(self, **_):
        self.turn.cancel()

    async def prompt(self, session_id, prompt, **_):
        client = self.client

        async def update(session_update):
            await client.session_update(session_id, session_update)

        async def say(text):
            await update(schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)))

        async def ask(**tool):
            kinds = ("allow_once", "reject_once")
            options = [schema.PermissionOption(option_id=k, name=k, kind=k) for k in kinds]
            call = schema.ToolCallUpdate(tool_call_id=os.urandom(4).hex(), title="a tool", **tool)
            return (await client.request_permission(session_id, call, options)).outcome.option_id

        async def terminal(command, **options):
            return (await client.create_terminal(session_id, command, **options)).terminal_id

        async def attempt(method, *arguments, **options):
            try:
                response = await getattr(client, method)(session_id, *arguments, **options)
            except acp.RequestError as error:
                return error.code
            return dump_model(response) if response else {}

        names = {**vars(schema), **globals(), **locals(), "session": session_id, "seen": self.seen}
        body = textwrap.indent(textwrap.dedent(prompt[0].text), " ")
        exec(f"async def turn():\n{body}", names)  # noqa: S102
        self.turn = asyncio.create_task(names["turn"]())
        try:
            answer = await self.turn
        except asyncio.CancelledError:
            return acp.PromptResponse(stop_reason="cancelled")
        await say(json.dumps({"answer": answer}))
        return acp.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(Agent(), use_unstable_protocol=True))
