"""Splits a document into segments: the sentences, lines and table rows that passages consist of."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple

from recall_agent.text.chunking import SENTENCE_END, Boundary, Segment, split_passages

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

Syntax = Literal["markdown", "mdx", "plain"]

MAX_HEADING_LENGTH = 200
MAX_ROW_LENGTH = 2_000

# Replaces each character that is not stored, so that offsets into the source stay valid.
_HIDDEN = "\0"
_CLOSERS = {"<!--": "-->", "{/*": "*/}", "<script": "</script>", "<style": "</style>"}
_OPENER_PATTERN = re.compile(r"`+|\\.|<!--|\{/\*|^ {0,3}<(?:script|style)\b", re.MULTILINE)
_DATA_URI_PATTERN = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{100,}")
_FRONT_MATTER_PATTERN = re.compile(r"---[ \t]*\n(?:[ \t]*(?:#.*)?\n)*+[\w-]+:\s")
_FRONT_MATTER_SYNTAX_PATTERN = re.compile(r"(?m)^(?:---+|\.\.\.|#.*)[ \t]*$\n?")
_MDX_STATEMENT_PATTERN = re.compile(
    r"import\s(?:[^\"']*\sfrom\s+)?[\"']|export\s+(?:const|default|function|let|var|\{)"
)
_ANCHOR_PATTERN = re.compile(r"\{[:#][^{}]*\}$")
_LINE_END = r"\n(?:[ \t]*+\n)*+"
_LINE_END_PATTERN = re.compile(_LINE_END)
_SENTENCE_OR_LINE_END_PATTERN = re.compile(
    rf"(?P<sentence>{SENTENCE_END})(?:[ \t]*+{_LINE_END}|[ \t]++|(?<=[。！？]))|{_LINE_END}"
)


class DocumentPart(NamedTuple):
    """A whole document or, of a PDF, the text of one section on one page."""

    text: str
    syntax: Syntax = "markdown"
    section: str = ""
    page: int | None = None


class _Kind(Enum):
    PROSE = auto()
    HTML = auto()
    CODE = auto()
    HEADING = auto()
    TABLE_HEADER = auto()
    TABLE_ROW = auto()
    FRONT_MATTER = auto()


_KINDS_BY_TOKEN = {
    "html_block": _Kind.HTML,
    "fence": _Kind.CODE,
    "code_block": _Kind.CODE,
    "heading_open": _Kind.HEADING,
    "thead_open": _Kind.TABLE_HEADER,
    "tr_open": _Kind.TABLE_ROW,
    "front_matter": _Kind.FRONT_MATTER,
}


@dataclass(slots=True)
class _Block:
    """A leaf block, with the blank lines after it. The blocks of a text cover all of it."""

    start: int
    boundary: Boundary = Boundary.BLOCK
    kind: _Kind = _Kind.PROSE
    end: int = 0
    heading_level: int = 0
    heading: str = ""


class _BlockTokens(list["Token"]):
    """Keeps only the tokens that open a block or hold a heading, which bounds memory use."""

    def append(self, token: Token) -> None:
        is_content = token.type == "inline" and self[-1].type != "heading_open"
        if not (is_content or token.nesting < 0 or token.type in ("th_open", "td_open")):
            super().append(token)


def segment_part(part: DocumentPart) -> list[Segment]:
    """Return the segments of `part`, whose lines must end in "\\n". Comments are omitted."""
    if part.syntax == "plain":
        blocks, text = [_Block(0, end=len(part.text))], part.text
    else:
        blocks = _parse_blocks(part.text, part.syntax)
        text = _hide_markup(part.text, blocks, part.syntax)
        blocks = [b for b in blocks if text[b.start : b.end].replace(_HIDDEN, "").strip()]
    segments: list[Segment] = []
    header = ""
    for block, section, next_block in _assign_sections(blocks, part.section):
        if block.kind is _Kind.TABLE_HEADER and next_block and next_block.kind is _Kind.TABLE_ROW:
            header = re.sub(r"-{4,}", "---", _compact_row(text[block.start : block.end]))
            header = header[:MAX_ROW_LENGTH].rstrip("\n") + "\n"
            continue
        row_header = header if block.kind is _Kind.TABLE_ROW else ""
        for start, end, boundary in _split_block(text, block):
            content = text[start:end].replace(_HIDDEN, "")
            if content.strip():
                content = _compact_row(content) if row_header else content
                segments.append(Segment(content, start, end, boundary, section, row_header))
            elif segments and not segments[-1].text.endswith("\n"):
                separator = "\n" if "\n" in content else " "
                segments[-1] = segments[-1]._replace(text=segments[-1].text.rstrip() + separator)
    return segments


def format_section(headings: Sequence[str]) -> str:
    return " > ".join(" ".join(h.split())[:MAX_HEADING_LENGTH] for h in headings if h.strip())


@cache
def _build_parser(syntax: Syntax, has_front_matter: bool) -> MarkdownIt:
    # Imported lazily, since most commands add no document.
    from markdown_it import MarkdownIt
    from mdit_py_plugins.front_matter import front_matter_plugin

    # Without the rule `reference`, a link definition is a paragraph, and so has a token.
    parser = MarkdownIt("commonmark").enable("table").disable("reference")
    if has_front_matter:
        parser.use(front_matter_plugin)
    # In MDX, the content of a component is Markdown at any indentation.
    return parser.disable(["code", "html_block"]) if syntax == "mdx" else parser


def _parse_blocks(text: str, syntax: Syntax) -> list[_Block]:
    # The plugin takes any leading `---` for front matter, also a thematic break.
    parser = _build_parser(syntax, bool(_FRONT_MATTER_PATTERN.match(text)))
    tokens = parser.block.parse(text, parser, {}, _BlockTokens()) or []
    line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    blocks = [_Block(0)]
    for index, token in enumerate(tokens):
        if not token.map or token.type == "inline":
            continue
        if (start := line_starts[token.map[0]]) > blocks[-1].start:
            blocks.append(_Block(start, Boundary.ITEM if token.level else Boundary.BLOCK))
        block = blocks[-1]
        if block.kind is _Kind.PROSE:
            block.kind = _KINDS_BY_TOKEN.get(token.type, _Kind.PROSE)
        if token.type == "tbody_open":
            block.boundary = Boundary.BLOCK
        elif token.type == "heading_open" and not token.level:
            block.heading_level = int(token.tag.removeprefix("h"))
            block.heading = _render_heading(parser, tokens[index + 1])
    for block, next_block in pairwise([*blocks, _Block(len(text))]):
        block.end = next_block.start
    return blocks


def _render_heading(parser: MarkdownIt, inline: Token) -> str:
    """Return the text of a heading without its emphasis, link targets and anchor."""
    source = " ".join(inline.content[: 5 * MAX_HEADING_LENGTH].split())
    children = parser.parseInline(_ANCHOR_PATTERN.sub("", source))[0].children or []
    return "".join(child.content for child in children if child.type != "html_inline")


def _hide_markup(text: str, blocks: Sequence[_Block], syntax: Syntax) -> str:
    """Return `text` with `_HIDDEN` in place of comments, scripts and embedded images."""
    last_closers = {closer: text.rfind(closer) for closer in _CLOSERS.values()}
    spans = [(0, 0)]
    for block in blocks:
        if block.kind is _Kind.FRONT_MATTER:
            matches = _FRONT_MATTER_SYNTAX_PATTERN.finditer(text, block.start, block.end)
            spans += (match.span() for match in matches)
        elif block.kind is _Kind.CODE or block.end <= spans[-1][1]:
            continue
        elif syntax == "mdx" and _MDX_STATEMENT_PATTERN.match(text, block.start, block.end):
            spans.append((block.start, block.end))
        else:
            spans += _find_comments(text, block, max(block.start, spans[-1][1]), last_closers)
    pieces = (
        text[previous_end:start] + _HIDDEN * (end - start)
        for (_, previous_end), (start, end) in pairwise([*spans, (len(text), len(text))])
    )
    return _DATA_URI_PATTERN.sub(lambda match: _HIDDEN * len(match[0]), "".join(pieces))


def _find_comments(
    text: str, block: _Block, position: int, last_closers: dict[str, int]
) -> Iterator[tuple[int, int]]:
    """Yield the span of each closed comment that starts in `block`, outside code spans."""
    unclosed = set()
    while match := _OPENER_PATTERN.search(text, position, block.end):
        opener, position = match[0].strip(), match.end()
        if opener.startswith("`") and block.kind is not _Kind.HTML:
            position = max(position, text.find(opener, position, block.end) + len(opener))
        elif (closer := _CLOSERS.get(opener)) and last_closers[closer] >= position:
            # A comment in the middle of a line of prose cannot continue past its block.
            is_inline = block.kind is not _Kind.HTML and text[match.start() - 1] != "\n"
            if is_inline and closer in unclosed:
                continue
            end = text.find(closer, position, block.end if is_inline else None)
            if end < 0:
                unclosed.add(closer)
            else:
                position = end + len(closer)
                yield match.start(), position


def _assign_sections(
    blocks: Sequence[_Block], section: str
) -> Iterator[tuple[_Block, str, _Block | None]]:
    """Yield each block, its heading path and the next block. Omit headings of headings."""
    headings: dict[int, str] = {}
    front_matter = None
    for block, next_block in zip(blocks, [*blocks[1:], None], strict=False):
        if level := block.heading_level:
            headings = {k: v for k, v in headings.items() if k < level} | {level: block.heading}
            section = format_section(list(headings.values()))
        if block.kind is _Kind.FRONT_MATTER and next_block:
            front_matter = block
        elif not (level and next_block and next_block.heading_level > level):
            if front_matter:
                yield front_matter, section, block
                front_matter = None
            yield block, section, next_block


def _split_block(text: str, block: _Block) -> Iterator[tuple[int, int, Boundary]]:
    """Yield the span of each segment of `block`, and the boundary before it."""
    if block.kind is _Kind.TABLE_ROW and (
        len(_compact_row(text[block.start : block.end])) <= MAX_ROW_LENGTH
    ):
        yield block.start, block.end, block.boundary
        return
    pattern = _LINE_END_PATTERN if block.kind is _Kind.CODE else _SENTENCE_OR_LINE_END_PATTERN
    start, boundary = block.start, block.boundary
    while start < block.end:
        match = pattern.search(text, start, block.end)
        for piece in split_passages(text[start : match.end() if match else block.end]):
            yield start, start + len(piece), boundary
            start, boundary = start + len(piece), Boundary.WORD
        if match and match[0].count("\n") > 1:
            boundary = Boundary.ITEM
        elif match:
            boundary = Boundary.SENTENCE if match.lastgroup else Boundary.LINE


def _compact_row(row: str) -> str:
    """Remove the padding that aligns a table's columns."""
    return re.sub(r" {2,}", " ", row.replace(_HIDDEN, ""))
