"""The manual's pages, read as GitHub reads them."""

import functools
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.programs import ROOT

PAGES = [
    "README.md",
    "examples/README.md",
    *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")),
]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def _inline(page, *kinds):
    return [part for token in _tokens(page) for part in token.children or [] if part.type in kinds]


def blocks(page):
    found = [token for token in _tokens(page) if token.type in ("fence", "code_block")]
    return [Block(page, token.map[0] + 1, token.info, token.content) for token in found]


def examples(page, language):
    return [block.text for block in blocks(page) if block.language == language]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    return [link.attrGet("href") or link.attrGet("src") for link in _inline(page, "link_open", "image")]


def anchors(page):
    tokens = _tokens(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
