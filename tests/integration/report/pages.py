"""Reads a Markdown report, and runs its commands."""

import shlex
import subprocess
import sys

from markdown_it import MarkdownIt


def list_headings(page, tag="h3"):
    tokens = MarkdownIt("gfm-like").parse(page)
    texts = (tokens[i + 1].content for i, t in enumerate(tokens) if t.tag == tag and t.nesting == 1)
    return [" ".join(word for word in text.split() if word.isascii()) for text in texts]


def run_command(page, label):
    """Run the first command with that label in a shell, as a reader would."""
    inline = next(t for t in MarkdownIt("gfm-like").parse(page) if t.content.startswith(label))
    script = f'corral() {{ {shlex.quote(sys.executable)} -P -m corral "$@"; }}\n'
    script += inline.children[-1].content
    process = subprocess.run(
        ["sh", "-c", script], input="", capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process
    return process.stdout
