"""Checks that bash would parse a script in the same way as tree-sitter.

The grammar is made for editors: it skips characters that are special to bash, and leaves some
substitutions as plain text. A tree that could hide a command in this way is rejected.
"""

import re
from collections.abc import Iterator

from tree_sitter import Node

from corral.actors.session.shell.words import (
    SUBSTITUTIONS,
    get_source,
    mask_expansions,
    replace_nodes,
)

# Nodes within which a newline would end the command.
_SINGLE_LINE_TYPES = (
    *("command", "declaration_command", "unset_command", "redirected_statement"),
    *("file_redirect", "herestring_redirect", "heredoc_redirect", "negated_command"),
)
_SINGLE_WORD_TYPES = ("concatenation", "command_name", "simple_expansion", "variable_assignment")
# Nodes within which only command substitutions matter, and quotes may not quote.
_OPAQUE_TYPES = ("expansion", "arithmetic_expansion", "subscript", "regex", "extglob_pattern")
_SUBSTITUTION_START = r"`|\$[({\[]"
_LEAF_PATTERNS = {
    "word": r"""(?:[^ \t\n;&|<>()`'"\\]|\\[^\n])*""",
    "raw_string": r"'[^']*'",
    "ansi_c_string": r"(?s)\$'(?:[^'\\]|\\.)*'",
    "file_descriptor": r"\d+",
    "heredoc_start": r"""\\?[\w.-]+|'[\w .-]+'|"[\w .-]+\"""",
}


class UnresolvedError(Exception):
    """What the script runs cannot be determined statically."""


def is_backtick_substitution(node: Node) -> bool:
    return node.type == "command_substitution" and get_source(node).endswith("`")


def follows_omitted_dash(node: Node, source: bytes) -> bool:
    """The grammar omits the `-` of `python - <<EOF`."""
    previous = node.prev_sibling
    is_redirect = node.type in ("heredoc_redirect", "file_redirect")
    return bool(is_redirect and previous and source[previous.end_byte : node.start_byte] == b" - ")


def validate_script(root: Node, source: bytes) -> None:
    _require_valid(not root.has_error)
    _require_valid(not (source[: root.start_byte] + source[root.end_byte :]).strip(b" \t\n"))
    _validate_node(root, source)


def _require_valid(condition: object) -> None:
    if not condition:
        raise UnresolvedError


def _remove_escapes(text: str) -> str:
    return re.sub(r"(?s)\\.", lambda match: "" if match[0] == "\\\n" else "_", text)


def _validate_node(node: Node, source: bytes) -> None:
    text, children = get_source(node), node.children
    if is_backtick_substitution(node):  # its content is parsed separately
        return _require_valid(re.fullmatch(r"(?s)\s*\$?`(?:[^`\\]|\\.)*`", text))
    if node.type in _OPAQUE_TYPES or (children and children[0].type == "(("):
        children = list(_find_substitutions(node))
        _validate_opaque_text(replace_nodes(node, children))
    elif node.type == "string":
        _require_valid(text[0] == '"')
        content = _remove_escapes(mask_expansions(node)[1:-1])
        _require_valid(not re.search(rf'{_SUBSTITUTION_START}|["\\]', content))
    elif node.type == "heredoc_body":
        pass  # validated with its delimiter
    elif node.type == "comment":
        preceding = source[: node.start_byte]
        _require_valid(
            preceding[-1:] in b" \t\n;" and preceding[-2:-1] != b"\\" and "\n" not in text
        )
    elif children:
        _validate_gaps(node, source)
    elif node.type in _LEAF_PATTERNS:
        _require_valid(re.fullmatch(_LEAF_PATTERNS[node.type], text))
    if node.type == "heredoc_redirect":
        _validate_heredoc(node, source)
    elif node.type == "test_command":
        _validate_test(node)
    elif node.type == "$" and node.parent and node.parent.type != "simple_expansion":
        following = source[node.end_byte : node.end_byte + 1]
        _require_valid(text == "$" and following not in (b"\\", b"{", b"(", b"["))
        _require_valid(following != b"'" or node.parent.type == "string")
    elif node.type == "``":
        _require_valid(text == "``")
    for child in children:
        _validate_node(child, source)


def _find_substitutions(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from [child] if child.type in SUBSTITUTIONS else _find_substitutions(child)


def _validate_opaque_text(text: str) -> None:
    # `${x@P}` expands a value as a prompt, and `${ list; }` is a substitution in bash 5.3.
    _require_valid(not re.search(r"""[`']|[<>]\(|\$\((?!\()|\\["$}\n]|@P|\$\{[\s|]""", text))
    _require_valid(text.count("${") == text.count("}") and text.count('"') % 2 == 0)
    is_enclosed = text.lstrip().startswith(("${", "$((", "(("))
    _require_valid(is_enclosed or not re.search(r"[;&\s]", text))


def _validate_gaps(node: Node, source: bytes) -> None:
    """Only whitespace may lie between the children of `node`."""
    pattern = rb"(?:[ \t\n]|\\\n)*"
    if node.type in _SINGLE_LINE_TYPES:
        pattern = rb"(?:[ \t]|\\\n)*"
    elif node.type in _SINGLE_WORD_TYPES:
        pattern = b""
    offset = node.start_byte
    for child in node.children:
        if child.type in ("heredoc_body", "heredoc_end"):
            return
        gap = source[offset : child.start_byte]
        _require_valid(re.fullmatch(pattern, gap) or follows_omitted_dash(child, source))
        # A continuation may join two tokens. `syntax` does so only for the words of a command.
        _require_valid(node.type == "command" or not gap or gap.replace(b"\\\n", b""))
        offset = child.end_byte
    _require_valid(re.fullmatch(pattern, source[offset : node.end_byte]))


def _validate_test(node: Node) -> None:
    """`[` is an ordinary command, which an operator or a newline ends."""
    opening, closing = node.children[0], node.children[-1]
    text = replace_nodes(node, _find_substitutions(node))
    _require_valid(text.removeprefix(opening.type)[:1] == " ")
    _require_valid(text.removesuffix(closing.type)[-1:] == " ")
    _require_valid(opening.type == "[[" or not re.search(r"[;&|\n]|<<", text))


def read_heredoc(redirect: Node, source: bytes) -> tuple[str, bool]:
    """The body of a here-document, and whether its delimiter is quoted."""
    children = {child.type: child for child in redirect.children}
    body, end = children.get("heredoc_body"), children.get("heredoc_end")
    if not (body and end and "heredoc_start" in children):
        raise UnresolvedError
    start_byte = source.find(b"\n", (body.prev_sibling or body).end_byte) + 1
    is_quoted = get_source(children["heredoc_start"])[:1] in ("'", '"', "\\")
    return source[start_byte : end.start_byte].decode(), is_quoted


def _validate_heredoc(redirect: Node, source: bytes) -> None:
    text, is_quoted = read_heredoc(redirect, source)
    children = {child.type: child for child in redirect.children}
    body, end = children["heredoc_body"], children["heredoc_end"]
    header_end = (body.prev_sibling or body).end_byte
    _require_valid(b"\n" not in source[redirect.start_byte : header_end])
    _require_valid(re.match(rb"[ \t]*\n", source[header_end : end.start_byte]))
    delimiter = get_source(children["heredoc_start"]).strip("'\"\\")
    lines = (text if is_quoted else text.replace("\\\n", "")).split("\n")
    lines[-1] += get_source(end)
    lines = [line.lstrip("\t") if "<<-" in children else line for line in lines]
    _require_valid(lines[-1] == delimiter and delimiter not in lines[:-1])
    _require_valid(source[end.end_byte : end.end_byte + 1] in (b"", b"\n"))
    # Within `$(...)`, bash also ends the body at a delimiter that a parenthesis follows.
    _require_valid(not any(line.startswith(delimiter) and ")" in line for line in lines))
    if not is_quoted:
        skipped_text = source[header_end : body.start_byte].decode()
        content = _remove_escapes(skipped_text + mask_expansions(body))
        _require_valid(not re.search(r"`|\$[(\[]|\$\{(?!\w+\})", content))
