"""The variables that a sandbox sees: an allow-list, so that the caller's secrets stay outside."""

import re
from collections.abc import Collection, Mapping

from corral.actors.keeper.sandbox.agent_profiles import AgentProfile

# They name files, which must be readable wherever the variables are set.
FILE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_BASIC_PATTERNS = (
    r"PATH|HOME|USER|LOGNAME|SHELL|PWD|TERM|COLORTERM|NO_COLOR|FORCE_COLOR|CI|TZ|DO_NOT_TRACK",
    r"LANG|LANGUAGE|LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)|LOCALE_ARCHIVE",
    r"CORRAL_\w+|XDG_(CONFIG|DATA|STATE|CACHE)_HOME|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL|DATE)",
    r"SSL_CERT_(FILE|DIR)|(CURL|REQUESTS)_CA_BUNDLE|GIT_SSL_CAINFO|NODE_EXTRA_CA_CERTS",
    # Toolchains
    r"(LD_LIBRARY|LIBRARY|PKG_CONFIG|NODE|GEM)_PATH|(PYTHON|GO|CLASS|C)PATH|CC|CXX",
    r"VIRTUAL_ENV|CONDA_PREFIX|PYTHON(HOME|UTF8|UNBUFFERED|DONTWRITEBYTECODE)|GOROOT",
    r"(PYENV|RBENV|NODENV)_(ROOT|VERSION)|(ASDF|MISE)_DATA_DIR|NVM_DIR|UV_PYTHON_INSTALL_DIR",
    r"(JAVA|CARGO|RUSTUP|GEM|VOLTA|PNPM)_HOME|RUSTUP_TOOLCHAIN|DOTNET_ROOT",
)


def filter_variables(
    variables: Mapping[str, str], profile: AgentProfile, explicit_names: Collection[str]
) -> dict[str, str]:
    """Keep the basic variables, those of the agent with `profile`, and `explicit_names`."""
    cloud_patterns = [
        pattern
        for switch, pattern in profile.cloud_variables.items()
        if variables.get(switch, "").lower() not in ("", "0", "false")
    ]
    allowed = re.compile("|".join((*_BASIC_PATTERNS, profile.variables, *cloud_patterns)))
    return {
        name: value
        for name, value in variables.items()
        if name in explicit_names or allowed.fullmatch(name)
    }
