"""Which hosts a sandbox may reach, given its provider's variables and settings."""

import json
import os

import pytest

from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.sandbox.network_plan import plan_network
from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.protocol.api.host_patterns import is_covered
from corral.protocol.config.file import BUILT_IN_PROVIDERS, Provider
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import Sandbox

PROVIDERS = BUILT_IN_PROVIDERS | {"qwen": Provider(("qwen",)), "other": Provider(("other",))}
URL = "https://Gateway.test/v1"
CODEX_SETTINGS = f"""
model_provider = "used"
# openai_base_url = "http://localhost:1"
model_providers.used.base_url = "{URL}"
model_providers.unused.base_url = "http://localhost:2"
mcp_servers.a.env.OPENAI_BASE_URL = "http://localhost:3"
"""
OPENCODE_SETTINGS = """{
  // "provider": {"old": {"api": "http://localhost:1"}},
  "provider": {"a": {"options": {"baseURL": "https://{env:OPENCODE_HOST}/v1",},},}, /* , */
}"""


@pytest.fixture
def build_policy(tmp_path):
    def build_policy(provider, files=None, arguments=(), allow_hosts=(), **variables):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        variables["HOME"] = str(tmp_path)
        environ = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        argv = list(map(os.fsencode, ("agent", *arguments)))
        launch = LaunchSpec("p", argv, bytes(tmp_path / "work"), dict(environ), 0, (0, 0))
        sandbox, home = Sandbox(allow_hosts), Home(tmp_path / "home")
        return NetworkPolicy(
            **plan_network(launch, sandbox, PROVIDERS.get(provider), environ, home)
        )

    return build_policy


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        ("claude", {"ANTHROPIC_BASE_URL": URL, "OPENAI_BASE_URL": "http://localhost:1"}),
        ("claude", {"files": {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": URL}}}}),
        ("codex", {"files": {".codex/config.toml": CODEX_SETTINGS}}),
        (
            "codex",
            {"files": {".codex/config.toml": "\ufeff" + CODEX_SETTINGS.replace("\n", "\r\n")}},
        ),
        ("codex", {"arguments": ("-c", f"openai_base_url={URL}")}),
        (
            "codex",
            {
                "arguments": (
                    "-cmodel_provider=a",
                    f'--config=model_providers.a={{base_url="{URL}"}}',
                )
            },
        ),
        (
            "gemini",
            {"files": {".gemini/.env": f'# a\r\nexport GOOGLE_GEMINI_BASE_URL="{URL}"\r\n'}},
        ),
        (
            "opencode",
            {
                "files": {".config/opencode/opencode.jsonc": OPENCODE_SETTINGS},
                "OPENCODE_HOST": "gateway.test",
            },
        ),
        ("copilot", {"COPILOT_PROVIDER_BASE_URL": URL}),
        ("qwen", {"files": {".qwen/settings.json": {"modelProviders": {"a": [{"baseUrl": URL}]}}}}),
        ("other", {"OPENAI_BASE_URL": URL, "APP_BASE_URL": "http://localhost:1"}),
    ],
)
def test_only_the_configured_base_url_is_trusted(build_policy, provider, options):
    assert set(build_policy(provider, **options).trusted_hosts) == {"gateway.test:443"}


@pytest.mark.parametrize(
    "files",
    [
        {"work/.claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": URL}}},
        {".claude/settings.json": "{"},
        {".claude/settings.json": {"env": ["ANTHROPIC_BASE_URL"]}},
        {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": "https://*.test"}}},
        {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": "http://[:1"}}},
    ],
)
def test_workspace_settings_and_invalid_settings_add_no_host(build_policy, files):
    assert build_policy("claude", files).trusted_hosts == ()


@pytest.mark.parametrize(
    ("provider", "options", "allowed_host", "blocked_host"),
    [
        ("claude", {"OPENAI_API_KEY": "k"}, "platform.claude.com", "api.openai.com"),
        (
            "claude",
            {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"},
            "bedrock-runtime.eu-west-1.amazonaws.com",
            "s3.eu-west-1.amazonaws.com",
        ),
        (
            "claude",
            {"CLAUDE_CODE_USE_VERTEX": "1"},
            "us-east5-aiplatform.googleapis.com",
            "storage.googleapis.com",
        ),
        ("codex", {}, "auth.openai.com", "api.anthropic.com"),
        ("opencode", {"GROQ_API_KEY": "k"}, "api.groq.com", "api.openai.com"),
        (
            "opencode",
            {"files": {".local/share/opencode/auth.json": {"openai": {}}}},
            "chatgpt.com",
            "api.groq.com",
        ),
    ],
)
def test_api_hosts_follow_the_provider(build_policy, provider, options, allowed_host, blocked_host):
    allowed_hosts = build_policy(provider, **options).allowed_hosts
    assert is_covered(f"{allowed_host}:443", allowed_hosts)
    assert not is_covered(f"{allowed_host}:22", allowed_hosts)
    assert not is_covered(f"{blocked_host}:443", allowed_hosts)


@pytest.mark.parametrize("provider", [None, "exec"])
def test_plain_command_gets_no_provider_host(build_policy, provider):
    policy = build_policy(provider, OPENAI_API_KEY="k", OPENAI_BASE_URL=URL)
    assert (policy.allowed_hosts, policy.trusted_hosts) == ((), ())


def test_each_loopback_address_has_one_listener(build_policy):
    allow_hosts = ("127.0.0.1:81", "localhost:81", "[::1]:81", "127.0.0.1:61080", "10.0.0.1:82")
    policy = build_policy("claude", None, (), allow_hosts, ANTHROPIC_BASE_URL="http://0.0.0.0:81")
    expected = ("127.0.0.1:61081", "127.0.0.1:61080", "[::1]:81", "localhost:81")
    assert policy.listen_addresses == expected


def test_no_proxy_selects_names_with_subdomains_and_ranges(build_policy):
    allow_hosts = ("10.1.2.3:80", "10.2.0.1")
    policy = build_policy(None, None, (), allow_hosts, NO_PROXY=".A.test,, 10.1.0.0/16 b.test:81")
    expected = ("a.test", "*.a.test", "10.1.2.3", "b.test:81", "*.b.test:81")
    assert policy.direct_hosts == expected
