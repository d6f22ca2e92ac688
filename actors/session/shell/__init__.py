"""Static analysis of command lines. Placeholders stand for text that is known only at run time."""

import re

# Placeholders that no command line may contain.
UNKNOWN_TEXT = "\0"  # any text within one word, as from "$x"
UNKNOWN_WORDS = "\1"  # any number of words, as from an unquoted $x or a glob
# One simple command: no operator, substitution or variable, except where it is quoted.
LITERAL_WORDS = r"""(?:[^;&|<>()`$#\n\r'"\\]|(?<=\w)#|'[^']*'|"(?:[^"$`\\]|\\.)*+"|\\.)*+"""


def get_known_prefix(text: str) -> str:
    return re.split(f"[{UNKNOWN_TEXT}{UNKNOWN_WORDS}]", text, maxsplit=1)[0]


def is_known(text: str) -> bool:
    return UNKNOWN_TEXT not in text and UNKNOWN_WORDS not in text
