"""Finds the simple commands of a bash script, with tree-sitter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from corral.actors.session.shell import UNKNOWN_WORDS, is_known
from corral.actors.session.shell.validation import (
    UnresolvedError,
    follows_omitted_dash,
    is_backtick_substitution,
    read_heredoc,
    validate_script,
)
from corral.actors.session.shell.words import evaluate_word, get_source

_COMMAND_TYPES = (
    *("command", "declaration_command", "unset_command"),
    *("variable_assignment", "variable_assignments"),
)
_REDIRECT_TYPES = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_WORD_TYPES = ("word", "raw_string", "string", "concatenation")
_SEQUENCE_TYPES = ("pipeline", "list", "negated_command")
# bash evaluates the subscript in such a value when it is used in arithmetic or as a name.
_SUBSCRIPT_SUBSTITUTION = r"\w\[[^\]]{0,200}(\$\(|`)"
# The grammar rejects `<<E 2>&1 | tail`, and accepts the equivalent `2>&1 <<E | tail`.
_HEREDOC_THEN_STDERR = r""" (<<-? ?(?:\w+|'\w+'|"\w+")) (2>&1|2>/dev/null)(?= \|)"""
_parser = Parser(Language(tree_sitter_bash.language()))


class SimpleCommand(NamedTuple):
    source: str
    words: list[str]  # with any assignments, and without redirections
    stdin: str  # the text of its here-document or here-string


def find_simple_commands(script: str) -> Iterator[SimpleCommand]:
    """Yield those that can be found, then raise UnresolvedError if there may be others."""
    source = re.sub(_HEREDOC_THEN_STDERR, r" \2 \1", script).encode() + b"\n"
    root = _parser.parse(source).root_node
    yield from _visit_node(root, source, [])
    if not is_known(script):
        raise UnresolvedError
    validate_script(root, source)


def _visit_node(node: Node, source: bytes, redirects: list[Node]) -> Iterator[SimpleCommand]:
    """`redirects` follow `node`. The grammar puts the words after a redirection inside it."""
    children = node.named_children
    if is_backtick_substitution(node):
        content = get_source(node).partition("`")[2][:-1]
        if '\\"' in content:  # its meaning depends on the enclosing quotes
            raise UnresolvedError
        yield from find_simple_commands(re.sub(r"\\([$`\\])", r"\1", content))
        return
    if node.type == "redirected_statement" and children[0].type not in _REDIRECT_TYPES:
        yield from _visit_node(children[0], source, [*children[1:], *redirects])
        children = children[1:]
    elif node.type in _SEQUENCE_TYPES and children:
        for child in children:
            yield from _visit_node(child, source, redirects if child == children[-1] else [])
        return
    elif node.type == "variable_assignment":
        yield _build_command(node, [node, *redirects], source)
    elif node.type in (*_COMMAND_TYPES, "redirected_statement"):
        yield _build_command(node, [*node.children, *redirects], source)
    elif redirects:
        yield _build_command(redirects[0], redirects, source)
    elif node.type in _WORD_TYPES and re.search(_SUBSCRIPT_SUBSTITUTION, evaluate_word([node])):
        raise UnresolvedError
    for child in children:
        if child.type == "variable_assignment" and node.type == "command":
            for part in child.named_children:
                yield from _visit_node(part, source, [])
        else:
            yield from _visit_node(child, source, [])


def _flatten_redirects(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type not in _REDIRECT_TYPES:
            yield node
            continue
        for child in node.children:
            if child.type in ("pipeline", "&&", "||", "heredoc_body"):
                break  # what follows a here-document's operator on its line is another command
            yield from _flatten_redirects([child])


def _is_operator(node: Node) -> bool:
    return not node.is_named and node.type.lstrip("&")[:1] in ("<", ">")


def _split_tokens(nodes: list[Node], source: bytes) -> list[list[Node]]:
    """Group adjacent nodes into words. A redirection's operator stands alone."""
    tokens: list[list[Node]] = []
    for node in _flatten_redirects(nodes):
        if node.type in ("subshell", "comment"):
            continue
        previous = tokens[-1][-1] if tokens else None
        gap = source[previous.end_byte : node.start_byte] if previous else b" "
        if not previous or gap.replace(b"\\\n", b"") or _is_operator(previous):
            tokens.append([node])
        elif not _is_operator(node):
            tokens[-1].append(node)
        else:
            descriptor = "".join(map(get_source, tokens[-1]))
            is_target = len(tokens) > 1 and _is_operator(tokens[-2][0])
            if re.fullmatch(r"\d+|\{\w+\}", descriptor) and node.type[0] != "&" and not is_target:
                tokens.pop()
            tokens.append([node])
    return tokens


def _build_command(node: Node, nodes: list[Node], source: bytes) -> SimpleCommand:
    words, inputs = [], []
    tokens = iter(_split_tokens(nodes, source))
    for token in tokens:
        operator = token[0]
        if not _is_operator(operator):
            is_test = len(token) == 1 and get_source(token[0]) in ("[", "[[")
            words.append("[" if is_test else evaluate_word(token))
            continue
        if operator.parent and follows_omitted_dash(operator.parent, source):
            words.append("-")
        target = [] if operator.type.endswith("&-") else next(tokens, [])
        if operator.type[0] == "<":
            inputs.append(_read_input(operator, target, source))
    stdin = inputs[0] if len(inputs) == 1 else UNKNOWN_WORDS
    return SimpleCommand(get_source(node), words, stdin)


def _read_input(operator: Node, target: list[Node], source: bytes) -> str:
    if source[operator.start_byte - 1 : operator.start_byte].isdigit():  # another descriptor
        return UNKNOWN_WORDS
    if operator.type == "<<<":
        return evaluate_word(target)
    if operator.type in ("<<", "<<-") and operator.parent:
        text, is_quoted = read_heredoc(operator.parent, source)
        return text if is_quoted else re.sub(r"[$`\\]", UNKNOWN_WORDS, text)
    return UNKNOWN_WORDS
