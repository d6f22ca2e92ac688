"""The git configuration that a sandbox sees: the user's and the repository's, without secrets."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from corral.actors.keeper.sandbox.git.commands import EXCLUDE_FILE, GitCommand

_SECTIONS = frozenset(
    (
        *("advice", "alias", "am", "apply", "author", "blame", "branch", "checkout", "clean"),
        *("commit", "committer", "core", "diff", "extensions", "feature", "filter", "format"),
        *("grep", "i18n", "index", "init", "lfs", "log", "merge", "pretty", "pull", "push"),
        *("rebase", "remote", "rerere", "stash", "status", "submodule", "tag", "trailer", "user"),
    )
)
INCLUDE_KEY = "include.path"
_PATH_KEYS = ("core.excludesfile", "core.hookspath")
_OMITTED_KEYS = ("extensions.refstorage", "extensions.worktreeconfig")
_OVERRIDES = {
    "core.bare": "false",
    "core.excludesfile": EXCLUDE_FILE,
    "core.fsmonitor": "false",
    "commit.gpgsign": "false",  # a sandbox has no signing key
    "tag.gpgsign": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")

type Settings = list[tuple[str, str]]


def read_settings(git: GitCommand, environ: Mapping[str, str]) -> Settings:
    """The paths that corral uses are expanded, and those of includes made absolute."""
    fields = git.run("config", "--list", "--null", "--show-origin").split("\0")
    settings = []
    for origin, entry in zip(fields[::2], fields[1::2], strict=False):
        key, separator, value = entry.partition("\n")
        is_include = key.startswith(("include.", "includeif."))
        if value.startswith("~/") and (is_include or key in _PATH_KEYS):
            value = os.path.join(environ.get("HOME", "/"), value[2:])
        if is_include:
            key = INCLUDE_KEY
            value = os.path.join(os.path.dirname(origin.removeprefix("file:")), value)
        if origin.startswith("file:"):
            settings.append((key, value if separator else "true"))
    return settings


def format_config(settings: Settings) -> bytes:
    allowed = [
        (key, value)
        for key, value in settings
        if key.partition(".")[0] in _SECTIONS and key not in _OMITTED_KEYS
    ]
    lines = []
    for key, value in (*allowed, *_OVERRIDES.items()):
        scope, _, name = key.rpartition(".")
        section, separator, subsection = scope.partition(".")
        header = f"{section} {_quote(subsection)}" if separator else section
        lines.append(f"[{header}]\n\t{name} = {_quote(value)}\n")
    return os.fsencode("".join(lines))


def read_ignore_patterns(settings: Settings, environ: Mapping[str, str]) -> bytes:
    """Return the user's global patterns, whose file a sandbox cannot see."""
    path = dict(settings).get("core.excludesfile") or str(_get_directory(environ) / "ignore")
    return Path(path).read_bytes() + b"\n" if os.path.isabs(path) and os.path.isfile(path) else b""


def list_user_files(environ: Mapping[str, str]) -> list[Path]:
    if path := environ.get("GIT_CONFIG_GLOBAL"):
        return [Path(path)]
    return [Path(environ.get("HOME", "/"), ".gitconfig"), _get_directory(environ) / "config"]


def _get_directory(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME', '')}/.config", "git")


def _quote(text: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", _URL_CREDENTIALS.sub("", text))
    return f'"{escaped.replace("\n", r"\n")}"'
