"""The value of a word after quote removal, with placeholders for its expansions."""

import re
from collections.abc import Iterable

from tree_sitter import Node

from corral.actors.session.shell import UNKNOWN_TEXT, UNKNOWN_WORDS

SUBSTITUTIONS = ("command_substitution", "process_substitution")
EXPANSIONS = (*SUBSTITUTIONS, "simple_expansion", "expansion", "arithmetic_expansion")
# These hold paths, and are commonly left unquoted, so each counts as one word.
_PATH_VARIABLE = r"\$\{?(HOME|PWD|TMPDIR|VIRTUAL_ENV|[A-Z_]*PATH|[A-Z_]+_(DIR|HOME|PREFIX|ROOT))\}?"


def get_source(node: Node) -> str:
    return (node.text or b"").decode()


def replace_nodes(parent: Node, nodes: Iterable[Node]) -> str:
    """The source of `parent`, with a placeholder for each of its descendants in `nodes`."""
    source, offset, pieces = parent.text or b"", 0, []
    for node in nodes:
        placeholder = UNKNOWN_WORDS if b"@" in (node.text or b"") else UNKNOWN_TEXT  # "$@"
        pieces += [source[offset : node.start_byte - parent.start_byte].decode(), placeholder]
        offset = node.end_byte - parent.start_byte
    return "".join(pieces) + source[offset:].decode()


def mask_expansions(node: Node) -> str:
    return replace_nodes(node, (child for child in node.children if child.type in EXPANSIONS))


def evaluate_word(nodes: list[Node]) -> str:
    """`nodes` are adjacent, so a shell parses them as one word."""
    has_braces = bool(re.search(r"(?s)\{.*(,|\.\.)", "".join(map(get_source, nodes))))
    return "".join(_evaluate_node(node, has_braces) for node in nodes)


def _evaluate_node(node: Node, has_braces: bool) -> str:
    source = get_source(node)
    match node.type:
        case "raw_string":
            return source[1:-1]
        case "ansi_c_string":
            return re.sub(r"(?s)\\.*", UNKNOWN_TEXT, source[2:-1])
        case "string":
            return re.sub(r'\\[$`"\\\n]|\$[^\s/"]', _replace_special, mask_expansions(node)[1:-1])
        case "simple_expansion" | "expansion" if re.fullmatch(_PATH_VARIABLE, source):
            return UNKNOWN_TEXT
        case kind if kind in (*EXPANSIONS, "$", "array", "translated_string"):
            return UNKNOWN_WORDS
    if node.children:
        return "".join(_evaluate_node(child, has_braces) for child in node.children)
    special_characters = "*?[${" if has_braces else "*?[$"
    return re.sub(rf"(?s)\\.|[{re.escape(special_characters)}]", _replace_special, source)


def _replace_special(match: re.Match[str]) -> str:
    """Remove a backslash. Any other match begins an expansion."""
    return match[0][1].strip("\n") if match[0][0] == "\\" else UNKNOWN_WORDS
