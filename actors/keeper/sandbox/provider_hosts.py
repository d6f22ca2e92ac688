"""The hosts of each provider's API, by default and as its user has configured them.

Only the user's own settings are read. A workspace's settings must not widen its sandbox.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from corral.actors.keeper.sandbox.agent_files import locate_directories
from corral.actors.keeper.sandbox.agent_profiles import get_agent_profile
from corral.protocol.api.host_patterns import format_pattern
from corral.protocol.api.host_syntax import parse_host_pattern
from corral.protocol.config.file import Provider
from corral.protocol.config.toml_parse import parse_toml

_ANTHROPIC = ("api.anthropic.com", "platform.claude.com")  # the second refreshes tokens
_OPENAI = ("api.openai.com", "chatgpt.com", "auth.openai.com")
_GEMINI = ("generativelanguage.googleapis.com",)
_GOOGLE_LOGIN = ("oauth2.googleapis.com", "cloudcode-pa.googleapis.com")
_VERTEX = ("aiplatform.googleapis.com", "*-aiplatform.googleapis.com", "oauth2.googleapis.com")
_COPILOT = ("*.githubcopilot.com", "api.github.com")
_DASHSCOPE = tuple(f"dashscope{region}.aliyuncs.com" for region in ("", "-intl", "-us"))
# For an agent that serves many vendors: by the prefix of `*_API_KEY`, or by opencode's name.
_VENDOR_HOSTS = {
    "anthropic": _ANTHROPIC,
    "openai": _OPENAI,
    **dict.fromkeys(("gemini", "google", "google_generative_ai"), _GEMINI),
    "github-copilot": _COPILOT,
    **dict.fromkeys(("dashscope", "alibaba"), _DASHSCOPE),
    "openrouter": ("openrouter.ai",),
    "deepseek": ("api.deepseek.com",),
    "mistral": ("api.mistral.ai",),
    "groq": ("api.groq.com",),
    "xai": ("api.x.ai",),
    "cerebras": ("api.cerebras.ai",),
    **dict.fromkeys(("moonshot", "moonshotai"), ("api.moonshot.ai",)),
}
_UNREPORTED_HOSTS = {
    "claude": ("*.datadoghq.com", "downloads.claude.ai", "mcp-proxy.anthropic.com"),
    "codex": ("ab.chatgpt.com",),
    "gemini": ("play.googleapis.com",),
    "opencode": ("models.opencode.ai",),
    "copilot": ("copilot-telemetry.githubusercontent.com", "*.exp-tas.com"),
    "qwen": ("*.rum.aliyuncs.com", "models.dev"),
}
_CODEX_LOCAL_URLS = {"ollama": "http://localhost:11434", "lmstudio": "http://localhost:1234"}
_JSON_STRING = r'("(?:[^"\\]|\\.)*")'


class ProviderHosts(NamedTuple):
    api_hosts: tuple[str, ...] = ()
    base_url_hosts: tuple[str, ...] = ()
    unreported_hosts: tuple[str, ...] = ()  # blocked too, but the agent works without them


def find_provider_hosts(
    provider: Provider | None, variables: Mapping[str, str], argv: list[str]
) -> ProviderHosts:
    """`variables` are those that the sandbox sees."""
    if provider is None or not provider.command:  # a check, or `exec`
        return ProviderHosts()
    profile = get_agent_profile(provider)
    directories = [path for path, _ in locate_directories(profile, variables)]
    finder = _FINDERS.get(profile.name, _find_vendor_endpoints)
    endpoints = [
        *finder(_Settings(dict(variables), directories, argv)),
        *_select_urls(provider.env, r"\w*(BASE_URL|API_BASE)"),
    ]
    urls = [endpoint.url for endpoint in endpoints if isinstance(endpoint, _BaseUrl)]
    return ProviderHosts(
        tuple(f"{endpoint}:443" for endpoint in endpoints if isinstance(endpoint, str)),
        tuple(host for url in urls if (host := _parse_url_host(url))),
        _UNREPORTED_HOSTS.get(profile.name, ()),
    )


class _BaseUrl(NamedTuple):
    url: object


class _Settings(NamedTuple):
    variables: dict[str, str]
    directories: list[str]
    argv: list[str]

    def read_files(self, *names: str) -> list[Any]:
        """Parse those that exist. The agent itself reports one that is invalid."""
        documents = []
        paths = {Path(directory, name): None for directory in self.directories for name in names}
        for path in paths:
            with suppress(OSError, ValueError, RecursionError):
                if path.is_file():
                    documents.append(_parse_settings(path.name, path.read_bytes()))
        return documents

    def add_variables(self, tables: Iterable[Any]) -> None:
        for table in tables:
            if isinstance(table, dict):
                self.variables.update({name: str(value) for name, value in table.items()})

    def is_enabled(self, name: str) -> bool:
        return self.variables.get(name, "").lower() not in ("", "0", "false")


type _Endpoints = Iterator[str | _BaseUrl]  # a str is a default host


def _find_claude_endpoints(settings: _Settings) -> _Endpoints:
    documents = settings.read_files("settings.json", "/etc/claude-code/managed-settings.json")
    settings.add_variables(_select_values(documents, "*.env"))
    variables = settings.variables
    yield from _ANTHROPIC
    yield from _select_urls(variables, r"ANTHROPIC_\w*BASE_URL")
    if settings.is_enabled("CLAUDE_CODE_USE_BEDROCK"):
        region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION", "us-east-1")
        for service in ("bedrock-runtime", "bedrock", "sts"):
            yield f"{service}.{region}.amazonaws.com"
    if settings.is_enabled("CLAUDE_CODE_USE_VERTEX"):
        yield from _VERTEX
    if resource := variables.get("ANTHROPIC_FOUNDRY_RESOURCE"):
        yield f"{resource.lower()}.services.ai.azure.com"


def _find_codex_endpoints(settings: _Settings) -> _Endpoints:
    documents = settings.read_files("config.toml", "/etc/codex/config.toml")
    for argument in settings.argv:  # `-c KEY=VALUE`, where a value that is not TOML is a string
        if override := re.fullmatch(r"(?:--config=|-c)?([\w.-]+) *= *(.+)", argument):
            try:
                documents.append(parse_toml(f"{override[1]}={override[2]}".encode()))
            except ValueError:
                with suppress(ValueError):
                    documents.append(parse_toml(f"{override[1]}='{override[2]}'".encode()))
    documents += _select_values(documents, "*.profiles.*")
    yield from _OPENAI
    yield from _select_urls(
        settings.variables, r"(OPENAI|CODEX_OSS)_BASE_URL|CODEX_\w+_URL_OVERRIDE"
    )
    urls = _select_values(documents, "*.openai_base_url", "*.chatgpt_base_url")
    for name in map(str, _select_values(documents, "*.model_provider")):
        tables = _select_values(documents, "*.model_providers")
        providers = [table.get(name) for table in tables if isinstance(table, dict)]
        urls += _select_values(providers, "*.base_url") or [_CODEX_LOCAL_URLS.get(name)]
    yield from map(_BaseUrl, urls)


def _find_gemini_endpoints(settings: _Settings) -> _Endpoints:
    settings.add_variables([*settings.read_files(".env"), dict(settings.variables)])
    yield from (*_GEMINI, *_GOOGLE_LOGIN, *_VERTEX)
    yield from _select_urls(settings.variables, r"GOOGLE_\w+_BASE_URL|CODE_ASSIST_ENDPOINT")


def _find_opencode_endpoints(settings: _Settings) -> _Endpoints:
    variables = settings.variables
    documents = settings.read_files("opencode.json", "opencode.jsonc", "config.json")
    with suppress(KeyError, ValueError):
        documents.append(_parse_settings("", variables["OPENCODE_CONFIG_CONTENT"].encode()))
    yield "opencode.ai"
    yield from _find_vendor_endpoints(settings)
    for table in (*settings.read_files("auth.json"), *_select_values(documents, "*.provider")):
        for vendor in table if isinstance(table, dict) else ():
            yield from _VENDOR_HOSTS.get(vendor, ())
    for url in _select_values(documents, "*.provider.*.options.baseURL", "*.provider.*.api"):
        yield _BaseUrl(re.sub(r"\{env:(\w+)\}", lambda name: variables.get(name[1], ""), str(url)))


def _find_copilot_endpoints(settings: _Settings) -> _Endpoints:
    yield from () if settings.is_enabled("COPILOT_OFFLINE") else _COPILOT
    yield from _select_urls(settings.variables, r"COPILOT_(PROVIDER_BASE|API)_URL")


def _find_qwen_endpoints(settings: _Settings) -> _Endpoints:
    documents = settings.read_files("settings.json")
    tables = (*_select_values(documents, "*.env"), *settings.read_files(".env"))
    settings.add_variables([*tables, dict(settings.variables)])
    yield from ("*.qwen.ai", *_DASHSCOPE)
    yield from _find_vendor_endpoints(settings)
    paths = ("*.modelProviders.*.*.baseUrl", "*.security.auth.baseUrl")
    yield from map(_BaseUrl, _select_values(documents, *paths))


def _find_vendor_endpoints(settings: _Settings) -> _Endpoints:
    for vendor, hosts in _VENDOR_HOSTS.items():
        yield from hosts if settings.variables.get(f"{vendor.upper()}_API_KEY") else ()
    yield from _select_urls(
        settings.variables, rf"(GOOGLE_)?({'|'.join(_VENDOR_HOSTS).upper()})_(BASE_URL|API_BASE)"
    )


_FINDERS: dict[str, Callable[[_Settings], _Endpoints]] = {
    "claude": _find_claude_endpoints,
    "codex": _find_codex_endpoints,
    "gemini": _find_gemini_endpoints,
    "opencode": _find_opencode_endpoints,
    "copilot": _find_copilot_endpoints,
    "qwen": _find_qwen_endpoints,
}


def _parse_settings(name: str, content: bytes) -> Any:
    if name.endswith(".toml"):
        return parse_toml(content)
    text = content.decode("utf-8-sig")
    if name == ".env":
        return dict(re.findall(r"""(?m)^[ \t]*(?:export +)?(\w+) *= *["']?([^\s"']*)""", text))
    for extension in (r"//.*|/\*[\s\S]*?\*/", r",(?=\s*[\]}])"):  # comments, trailing commas
        text = re.sub(f"{_JSON_STRING}|{extension}", r"\1", text)
    return msgspec.json.decode(text)


def _select_values(document: Any, *paths: str) -> list[Any]:
    """Return the values at the dotted `paths`, in which `*` is every item of a table or a list."""
    selected = []
    for path in paths:
        values = [document]
        for key in path.split("."):
            tables = (dict(enumerate(item)) if isinstance(item, list) else item for item in values)
            values = [
                value
                for table in tables
                if isinstance(table, dict)
                for name, value in table.items()
                if key in ("*", name)
            ]
        selected += values
    return selected


def _select_urls(variables: Mapping[str, str], name_pattern: str) -> list[_BaseUrl]:
    return [
        _BaseUrl(value) for name, value in variables.items() if re.fullmatch(name_pattern, name)
    ]


def _parse_url_host(url: object) -> str | None:
    """Return HOST:PORT, or None unless `url` is a valid HTTP URL."""
    with suppress(KeyError, ValueError):
        parts = urlsplit(str(url).strip())
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        if parts.hostname and "*" not in parts.hostname:
            return parse_host_pattern(format_pattern(parts.hostname, port))
    return None
