import pytest

from corral.actors.gateway.env_digests import EnvDigester
from corral.protocol.api.requests import CallerEnvironment

BASE_VARIABLES = {"HOME": "/home/user", "ANTHROPIC_API_KEY": "first", "PWD": "/a"}


def compute_digest(digester, variables):
    environ = "\0".join(f"{name}={value}" for name, value in variables.items())
    return digester.compute_credential_digest(CallerEnvironment(environ.encode()))


@pytest.fixture
def digester(tmp_path):
    return EnvDigester(tmp_path / "key")


@pytest.mark.parametrize(
    "name",
    [
        *("HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "https_proxy"),
        *("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "GEMINI_API_KEY", "GH_TOKEN"),
        *("ANTHROPIC_BASE_URL", "CLAUDE_CODE_USE_BEDROCK", "AWS_PROFILE"),
    ],
)
def test_variable_that_selects_a_login_changes_the_digest(digester, name):
    changed_digest = compute_digest(digester, BASE_VARIABLES | {name: "other"})
    assert changed_digest != compute_digest(digester, BASE_VARIABLES)


@pytest.mark.parametrize("name", ["PWD", "SHLVL", "PATH", "CORRAL_AGENT", "CORRAL_KEY", "TASK_ID"])
def test_unrelated_variable_and_order_do_not_change_the_digest(digester, name):
    variables = dict(reversed(BASE_VARIABLES.items())) | {name: "other", "OPENAI_API_KEY": ""}
    assert compute_digest(digester, variables) == compute_digest(digester, BASE_VARIABLES)


def test_digest_depends_on_the_stored_key(digester, tmp_path):
    digest = compute_digest(digester, BASE_VARIABLES)
    assert compute_digest(EnvDigester(tmp_path / "key"), BASE_VARIABLES) == digest
    assert compute_digest(EnvDigester(tmp_path / "other"), BASE_VARIABLES) != digest
