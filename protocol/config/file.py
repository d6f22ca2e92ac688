"""config.toml: its schema, its defaults, and errors that name the file and the key."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.mcp_servers import McpServer
from corral.protocol.api.os_errors import get_advice
from corral.protocol.api.requests import StrictStruct
from corral.protocol.config.durations import parse_duration
from corral.protocol.config.toml_convert import convert_table
from corral.protocol.config.toml_parse import parse_toml
from corral.protocol.messages.hooks import HookEvent, OperationHookEvent
from corral.protocol.storage.records import GracePeriods, Sandbox
lazy from corral.protocol.api.host_syntax import parse_host_pattern

_NulFreeText = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
_NonEmptyText = Annotated[str, Meta(min_length=1)]
_UsdPerMillion = Annotated[float, Meta(ge=0, le=1e9)]
_MAX_DURATION_S = 3600
EXEC = "exec"  # the provider whose whole command comes with the request
KINDS_THAT_REPORT_COST = ("claude",)


class Provider(StrictStruct, frozen=True):
    """How to start one kind of agent. The kind's adapter adds its arguments to the command."""

    command: Annotated[tuple[_NulFreeText, ...], Meta(min_length=1)]
    kind: Literal["acp", "claude", "codex", "wrapper", "command"] = "acp"
    env: dict[_VariableName, _NulFreeText] = {}  # noqa: RUF012 - msgspec copies the default
    default_env: dict[_VariableName, _NulFreeText] = {}  # noqa: RUF012
    # For the kind "acp" only.
    mode: _NonEmptyText | None = None
    options: dict[_NonEmptyText, _NonEmptyText] = {}  # noqa: RUF012
    auth_method: _NonEmptyText | None = None
    client_tools: bool = True
    reports_cost: bool = False
    # For "claude" and "codex" too.
    mcp_servers: dict[_NonEmptyText, McpServer] = {}  # noqa: RUF012

    @property
    def program(self) -> str | None:
        """The name of the executable, of the package that `npx` runs, or of the demo's script."""
        executable = os.path.basename(self.command[0]) if self.command else None
        operands = [argument for argument in self.command[1:] if not argument.startswith("-")]
        if executable in ("npx", "bunx") and operands:
            return operands[0].rpartition("@")[0] or operands[0]  # without `@VERSION`
        return _DEMO_AGENT.name if operands == [str(_DEMO_AGENT)] else executable


class Price(StrictStruct, frozen=True):
    """USD per million tokens. Cached ones cost as much as other input, unless stated."""

    input: _UsdPerMillion
    output: _UsdPerMillion
    cache_read: _UsdPerMillion | None = None
    cache_write: _UsdPerMillion | None = None


class Rule(StrictStruct, frozen=True):
    """The answer to a permission request that matches every given pattern."""

    answer: Literal["allow", "ask", "deny"]
    tool: _NonEmptyText | None = None
    command: _NonEmptyText | None = None
    path: _NonEmptyText | None = None

    def __post_init__(self) -> None:
        if not (self.tool or self.command or self.path):
            raise ValueError("a rule needs `tool`, `command` or `path`")


class Hook(StrictStruct, frozen=True):
    """A command that gets JSON on stdin: a line for `sh`, or a program and its arguments."""

    command: _NulFreeText | tuple[_NulFreeText, ...]
    on: tuple[HookEvent, ...] = get_args(OperationHookEvent)
    env: dict[_VariableName, _NulFreeText] = {}  # noqa: RUF012
    timeout: str | float = 30

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("`command` is empty")
        if not self.timeout_s:
            raise ValueError("`timeout` must be more than 0")

    @property
    def argv(self) -> tuple[str, ...]:
        command = self.command
        return ("/bin/sh", "-c", command) if isinstance(command, str) else _expand_home(command)

    @property
    def timeout_s(self) -> float:
        return _parse_seconds("timeout", self.timeout)


class _DefaultsTable(StrictStruct, frozen=True):
    provider: _NonEmptyText | None = None


class _LaunchTable(StrictStruct, frozen=True):
    login_shell: bool = False


class _LimitsTable(StrictStruct, frozen=True):
    max_running: Annotated[int, Meta(ge=1)] = 32
    trace_mib: Annotated[float, Meta(ge=0, le=1e9)] = 384
    log_mib: Annotated[float, Meta(ge=0, le=1e9)] = 1024
    keep_days: Annotated[float, Meta(ge=0, le=3650)] = 30
    max_children: Annotated[int, Meta(ge=1)] = 16
    max_depth: Annotated[int, Meta(ge=1)] = 2


class _SandboxTable(StrictStruct, frozen=True):
    default: bool = False
    allow_hosts: tuple[str, ...] = ()
    read: tuple[_NulFreeText, ...] = ()
    write: tuple[_NulFreeText, ...] = ()


class _StopTable(StrictStruct, frozen=True):
    interrupt_grace: str | float = GracePeriods().interrupt_s
    terminate_grace: str | float = GracePeriods().terminate_s
    kill_grace: str | float = GracePeriods().kill_s


class _RootTable(StrictStruct, frozen=True):
    # Named tables are converted one by one, because msgspec leaves dict keys out of its errors.
    providers: dict[str, Any] = {}  # noqa: RUF012
    prices: dict[str, Any] = {}  # noqa: RUF012
    hooks: dict[str, Any] = {}  # noqa: RUF012
    rules: tuple[Rule, ...] = ()
    defaults: _DefaultsTable = _DefaultsTable()
    launch: _LaunchTable = _LaunchTable()
    stop: _StopTable = _StopTable()
    limits: _LimitsTable = _LimitsTable()
    sandbox: _SandboxTable = _SandboxTable()


_DEMO_AGENT = Path(__file__).absolute().parents[2] / "demo_agent.py"
# opencode allows every tool unless a rule says ask, and `*_*` matches MCP tools. It never
# forwards a sub-agent's request, so `task` would hang.
_OPENCODE_RULES = dict.fromkeys(("bash*", "edit*", "web*", "*_*"), "ask") | {"task*": "deny"}
# Its last matching rule wins, and keys named in `tools` come first, so user rules still apply.
_OPENCODE_CONFIG = {
    "tools": dict.fromkeys(_OPENCODE_RULES, False),
    "permission": _OPENCODE_RULES,
    "experimental": {"continue_loop_on_deny": True},  # by default, a denial ends its turn
}
BUILT_IN_PROVIDERS = {
    "demo": Provider((sys.executable, "-I", "-S", str(_DEMO_AGENT))),
    "claude": Provider(("claude",), "claude"),
    "codex": Provider(("codex",), "codex"),
    "gemini": Provider(("gemini", "--acp"), client_tools=False),
    "opencode": Provider(
        ("opencode", "acp"),
        default_env={"OPENCODE_CONFIG_CONTENT": msgspec.json.encode(_OPENCODE_CONFIG).decode()},
        client_tools=False,
        reports_cost=True,
    ),
    "copilot": Provider(
        ("copilot", "--acp"),
        env={"COPILOT_ALLOW_ALL": "false"},
        options={"allow_all": "off"},
        client_tools=False,
    ),
    EXEC: Provider((), "command"),
}


class Config(Struct, frozen=True):
    path: Path
    providers: dict[str, Provider]
    prices: dict[str, Price]
    grace_periods: GracePeriods = field(name="graces")
    max_running: int
    trace_mib: float
    log_mib: float
    keep_days: float
    rules: tuple[Rule, ...]
    login_shell: bool
    hooks: dict[str, Hook]
    max_children: int  # that one caller of `corral mcp` may have running
    max_depth: int
    default_provider: str | None = None
    sandbox: Sandbox = Sandbox()
    is_sandbox_default: bool = False

    def get_default_provider(self) -> str:
        if self.default_provider is None:
            raise CorralError(
                ErrorCode.INVALID_REQUEST,
                "--provider is missing. Name one, as in `-p claude`, or set `provider` under "
                f"[defaults] in {self.path}. `corral doctor` lists those installed.",
            )
        return self.default_provider

    def get_provider(self, name: str) -> Provider:
        if name not in self.providers:
            raise CorralError(
                ErrorCode.PROVIDER_NOT_FOUND,
                f"There is no provider {name!r}. Use one of {', '.join(sorted(self.providers))}, "
                f"or add a [providers.NAME] table to {self.path}.",
            )
        return self.providers[name]


class ConfigFile:
    """Reads the file again whenever it has changed, so that an edit needs no restart."""

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, os.fspath(path)
        self._content = b""
        self.last_good = _parse_config(path, self._content)

    def read(self) -> Config:
        try:
            content = self._read_bytes()
            if content != self._content:
                self.last_good = _parse_config(self._path, content)
                self._content = content
        except OSError as error:
            message = f"{self._path}: {error}. {get_advice(error)}"
            raise CorralError(ErrorCode.INVALID_CONFIG, message) from None
        except (ValueError, RecursionError) as error:
            raise CorralError(
                ErrorCode.INVALID_CONFIG, f"{self._path}: {error}. Correct the file and try again."
            ) from None
        return self.last_good

    def _read_bytes(self) -> bytes:
        if not os.access(self._name, os.F_OK, follow_symlinks=False):
            return b""
        with io.FileIO(self._name) as file:  # unbuffered, because every request reads it
            return file.readall()

    def read_or_last_good(self) -> Config:
        """For running work, which an incomplete edit of the file must not affect."""
        self.is_valid()
        return self.last_good

    def is_valid(self) -> bool:
        try:
            self.read()
        except CorralError:
            return False
        return True


def _parse_config(path: Path, content: bytes) -> Config:
    file = convert_table(parse_toml(content), _RootTable, "")
    providers = {name: _parse_provider(name, table) for name, table in file.providers.items()}
    prices = {
        name: convert_table(table, Price, f"prices.{name}") for name, table in file.prices.items()
    }
    stop = msgspec.structs.asdict(file.stop)
    grace_periods = GracePeriods(
        *(_parse_seconds(f"stop.{name}", value) for name, value in stop.items())
    )
    return Config(
        path=path,
        providers=BUILT_IN_PROVIDERS | providers,
        prices=prices,
        grace_periods=grace_periods,
        rules=file.rules,
        default_provider=file.defaults.provider,
        login_shell=file.launch.login_shell,
        sandbox=_parse_sandbox(file.sandbox),
        is_sandbox_default=file.sandbox.default,
        hooks={
            name: convert_table(table, Hook, f"hooks.{name}") for name, table in file.hooks.items()
        },
        **msgspec.structs.asdict(file.limits),
    )


def _parse_provider(name: str, table: object) -> Provider:
    """A table with the name and the kind of a built-in provider extends it."""
    if name == EXEC:
        raise ValueError(f"providers.{EXEC}: that name is reserved for `corral exec`")
    built_in = BUILT_IN_PROVIDERS.get(name)
    if built_in and isinstance(table, dict) and table.get("kind", built_in.kind) == built_in.kind:
        table = msgspec.to_builtins(built_in) | table
    provider = convert_table(table, Provider, f"providers.{name}")
    if provider.kind != "acp":
        for key in msgspec.to_builtins(provider):
            if key == "mcp_servers" and provider.kind in ("claude", "codex"):
                continue
            if key not in ("command", "kind", "env", "default_env"):
                raise ValueError(f'providers.{name}.{key}: only the kind "acp" takes this setting')
    return msgspec.structs.replace(provider, command=_expand_home(provider.command))


def _parse_sandbox(table: _SandboxTable) -> Sandbox:
    try:
        allow_hosts = tuple(parse_host_pattern(text) for text in table.allow_hosts)
    except ValueError as error:
        raise ValueError(f"sandbox.allow_hosts: {error}") from None
    return Sandbox(
        allow_hosts,
        read=tuple(_parse_absolute_path("sandbox.read", path) for path in table.read),
        write=tuple(_parse_absolute_path("sandbox.write", path) for path in table.write),
    )


def _parse_absolute_path(key: str, text: str) -> str:
    path = os.path.expanduser(text)
    if not os.path.isabs(path):
        raise ValueError(f"{key}: {text!r} is not an absolute path. Begin it with / or ~/")
    return os.path.normpath(path)


def _expand_home(command: tuple[str, ...]) -> tuple[str, ...]:
    return (os.path.expanduser(command[0]), *command[1:])


def _parse_seconds(key: str, value: str | float) -> float:
    try:
        seconds = parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
    if not 0 <= seconds <= _MAX_DURATION_S:
        raise ValueError(f"{key}: give a duration from 0 to {_MAX_DURATION_S} seconds")
    return seconds
