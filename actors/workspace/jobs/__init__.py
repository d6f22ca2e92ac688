"""Jobs: small programs that do a workspace's git and file work, each in its own process.

A job can be killed at any point. Running it again, or running its inverse, then finishes or undoes
what it began. Jobs import no third-party package. The modules that every new worktree waits for
(`dispatch`, `interface`, `git`, `create`) import little more than `os`, because `subprocess`,
`pathlib` and `json` would triple their start-up time.
"""

import os
import sys


def build_job_argv(name: str, options: dict[str, str | None]) -> tuple[str, ...]:
    """`name` is the NAME of a request, and `options` holds the encoded request and JobPaths."""
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap.py")
    arguments = (f"{key}={text}" for key, text in options.items())
    return (sys.executable, "-I", "-S", "-X", "utf8", script, name, *arguments)
