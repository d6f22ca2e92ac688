"""Whatever an agent writes, a page has the same structure as for a plain word."""

import random
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.support.report_samples import render_sample

FRAGMENTS = [
    *("`", "``", "```", "````\n", "~~~", "\n", "\n\n", "\r", "\r\n", "\t", "    ", " ", "\\"),
    *("|", "\\|", "\n| a | b |\n| - | - |\n", "\n# ", "\n---\n", "\n> ", "\n- ", "**", "_", "$x$"),
    *("<script>alert(1)</script>", "</details>", "</code></pre>", "<!--", '"', "'", "&lt;"),
    *('"><img src=x onerror=alert(1)>', "![a](x.png)", "[a](x)", "[a]: x", "https://a.example"),
    *("\0", "\x1b[2J", "\x7f", "\x85", "\u202e", "\u2066", "\u2028", "\ufeff", "é", "{{ 7 * 7 }}"),
]
INVISIBLE_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
MARKER = "MARKER"


def generate_text(seed):
    generator = random.Random(seed)
    fragments = generator.choices(FRAGMENTS, k=generator.randint(1, 12))
    fragments.insert(generator.randint(0, len(fragments)), MARKER)
    return "".join(fragments)


def list_markdown_tokens(page):
    """Return each token's type and content, except the content of code."""
    blocks = MarkdownIt("gfm-like").parse(page)
    tokens = [token for block in blocks for token in block.children or [block]]
    return [
        (token.type, "" if token.type in ("fence", "code_inline") else token.content)
        for token in tokens
    ]


class ElementCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        if not (tag == "span" and [name for name, _ in attributes] == ["class"]):  # highlighting
            self.elements.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def make_plain_equivalent(text):
    """A diff has an element for each line, so keep their count."""
    return "\n".join("word" for _ in text.split("\n"))


@pytest.mark.parametrize("seed", range(25))
def test_text_adds_no_markdown_syntax(seed):
    text = generate_text(seed)
    page = render_sample(text, "markdown")
    expected_page = render_sample(make_plain_equivalent(text), "markdown")
    assert list_markdown_tokens(page) == list_markdown_tokens(expected_page)
    assert MARKER in page and not INVISIBLE_CHARACTERS.search(page)


@pytest.mark.parametrize("seed", range(10))
def test_text_adds_no_html_element(seed):
    text = generate_text(seed)
    page = render_sample(text, "html")
    expected_page = render_sample(make_plain_equivalent(text), "html")
    assert ElementCollector(page).elements == ElementCollector(expected_page).elements
    assert MARKER in page and not INVISIBLE_CHARACTERS.search(page)


def test_printable_text_is_shown_exactly():
    text = "`a` \\| <b> | &amp; ```"
    assert text in ElementCollector(render_sample(text, "html")).text
    tokens = MarkdownIt("gfm-like").parse(render_sample(text, "markdown"))
    assert f"{text}\n" in [token.content for token in tokens if token.type == "fence"]
    first_cell = tokens[[token.type for token in tokens].index("td_open") + 1]
    assert [child.content for child in first_cell.children] == [text]
