"""Signing commits with no prompt. `Git` already keeps ssh-keygen from asking for a passphrase."""

import os

from corral.actors.workspace.jobs.git import Git

_GPG_WRAPPER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "gpg_without_prompt")


def disable_prompts(git: Git) -> Git:
    """Return a Git whose gpg fails where its agent would open a dialog on the user's terminal."""
    pattern = r"^gpg\.(openpgp\.)?program$"  # two names of one setting
    entries = git.try_text("config", "--type=path", "--get-regexp", pattern) or ""
    program = entries.rpartition("\n")[2].partition(" ")[2] or "gpg"
    if os.path.basename(program) not in ("gpg", "gpg2"):
        return git
    return git.with_options(f"gpg.program={_GPG_WRAPPER}", CORRAL_GPG_PROGRAM=program)
