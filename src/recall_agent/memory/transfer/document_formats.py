"""Converts a file of each document format to Markdown or plain text.

Each library is imported on first use, since most commands read no document.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import ZipFile

from recall_agent.errors import InputError
from recall_agent.memory.documents import MAX_DOCUMENT_LENGTH
from recall_agent.text.segmentation import DocumentPart, Syntax, format_section

if TYPE_CHECKING:
    from pypdf import PdfReader

MAX_FILE_BYTES = 200_000_000
MAX_PDF_PAGES = 5_000
MAX_PDF_CONTENT_BYTES = 100_000_000
MAX_PDF_PAGE_BYTES = 10_000_000
MAX_DOCX_XML_BYTES = 20_000_000

_MEDIA_PATTERN = re.compile(r"/(?:media|embeddings|fonts)/[^/]*(?<!\.xml)$")
_CHARSET_PATTERN = re.compile(rb"""(?i)<(?:meta|\?xml)[^>]+(?:charset|encoding)=["']?([\w-]+)""")
# The row of dots between a title and its page number in a table of contents.
_DOT_LEADER_PATTERN = re.compile(r"(?: ?\.){5,} ?")
# Office saves a password-protected file, and one in the `.doc` format, in this container.
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"

# Without a handler, pypdf's notes on each defect that it repairs would go to standard error.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


class SourceFile(NamedTuple):
    name: str
    data: bytes
    encoding: str | None
    """The fallback for text that is not Unicode."""


def convert_file(file: SourceFile, suffix: str) -> list[DocumentPart]:
    """Return the text of `file`. Raise `InputError` if it is unreadable or over a limit."""
    if len(file.data) > MAX_FILE_BYTES:
        raise InputError(f"{file.name} is over the limit of {MAX_FILE_BYTES:,} bytes.")
    parts, length = [], 0
    for part in CONVERTERS[suffix](file) if file.data else ():
        parts.append(part)
        if (length := length + len(part.text)) > MAX_DOCUMENT_LENGTH:
            raise InputError(
                f"{file.name} is over the limit of {MAX_DOCUMENT_LENGTH:,} characters."
            )
    return parts


def _convert_text(syntax: Syntax, file: SourceFile) -> Iterator[DocumentPart]:
    yield DocumentPart(_decode_text(file), syntax)


def _decode_text(file: SourceFile) -> str:
    name, data, encoding = file
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as unicode_error:
        if not encoding:
            line = unicode_error.object.count(b"\n", 0, unicode_error.start) + 1
            raise InputError(
                f"{name}, line {line}: this is not UTF-8 or UTF-16, and its encoding cannot be "
                "detected. Specify it, as in --encoding windows-1252."
            ) from None
        try:
            text = data.decode(encoding)
        except (UnicodeError, LookupError) as error:
            raise InputError(f"{name} cannot be read as {encoding}: {error}.") from None
    if "\0" in text:
        raise InputError(f"{name} is not text: it contains a NUL character. Save it as UTF-8.")
    return text


@contextmanager
def _convert_errors(name: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A malformed file raises errors of any type in these libraries.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise InputError(f"{name} cannot be read as {format_name} ({cause}).") from error


# HTML and DOCX


def _convert_html(file: SourceFile) -> Iterator[DocumentPart]:
    declared = _CHARSET_PATTERN.search(file.data, 0, 4_096)
    if declared and not file.encoding and not declared[1].lower().startswith(b"utf"):
        # Browsers read ISO 8859-1 as its superset.
        encoding = re.sub("(?i)^iso-8859-1$", "windows-1252", declared[1].decode())
        file = file._replace(encoding=encoding)
    with _convert_errors(file.name, "HTML"):
        yield DocumentPart(_convert_to_markdown(_decode_text(file)))


def _convert_to_markdown(html: str) -> str:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    options = ConversionOptions(
        compact_tables=True,
        extract_metadata=False,
        skip_images=True,
        # Some sites put the whole page in a form.
        preprocessing=PreprocessingOptions(remove_forms=False),
    )
    return convert(html, options).content or ""


def _convert_docx(file: SourceFile) -> Iterator[DocumentPart]:
    import mammoth

    if file.data.startswith(_COMPOUND_FILE_SIGNATURE):
        raise InputError(
            f"{file.name} has a password, or is in the format of Word 97. "
            "Save it as DOCX with no password."
        )
    with _convert_errors(file.name, "DOCX"):
        members = ZipFile(BytesIO(file.data)).infolist()
        size = sum(m.file_size for m in members if not _MEDIA_PATTERN.search(m.filename))
        if size > MAX_DOCX_XML_BYTES:
            raise InputError(
                f"{file.name} unpacks to {size:,} bytes without its images, which is over the "
                f"limit of {MAX_DOCX_XML_BYTES:,}."
            )
        html = mammoth.convert_to_html(
            BytesIO(file.data),
            convert_image=lambda image: [],
            style_map="p[style-name='Title'] => h1:fresh",
        ).value
        yield DocumentPart(_convert_to_markdown(html))


# PDF


def _convert_pdf(file: SourceFile) -> Iterator[DocumentPart]:
    """Yield the parts of each page. A page with no text has one empty part."""
    from pypdf import PasswordType, PdfReader

    with _convert_errors(file.name, "PDF"):
        pdf = PdfReader(BytesIO(file.data))
        if pdf.is_encrypted and pdf.decrypt("") is PasswordType.NOT_DECRYPTED:
            raise InputError(f"{file.name} has a password. Save it with no password.")
        _validate_pdf_size(file.name, pdf)
        headings_by_index = defaultdict(list)
        for index, headings in _iter_outline(pdf, pdf.outline, []):
            headings_by_index[index].append(headings)
        section, has_text = "", False
        for index, page in enumerate(pdf.pages):
            text = _DOT_LEADER_PATTERN.sub(" ", page.extract_text().replace("\0", ""))
            has_text |= bool(text.strip())
            sections = _split_page(text, section, headings_by_index[index])
            section = sections[-1][0]
            for heading_path, body in [s for s in sections if s[1].strip()] or [(section, "")]:
                yield DocumentPart(body, "plain", heading_path, index + 1)
    if not has_text:
        raise InputError(
            f"{file.name} has no text layer, so it is probably a scan. Run OCR on it first."
        )


def _validate_pdf_size(name: str, pdf: PdfReader) -> None:
    if len(pdf.pages) > MAX_PDF_PAGES:
        raise InputError(
            f"{name} has {len(pdf.pages):,} pages, which is over the limit of {MAX_PDF_PAGES:,}."
        )
    total_size = 0
    for page in pdf.pages:
        contents = page.get_contents()
        size = 0 if contents is None else len(contents.get_data())
        total_size += size
        if size > MAX_PDF_PAGE_BYTES or total_size > MAX_PDF_CONTENT_BYTES:
            raise InputError(
                f"{name} unpacks to more than the limit of {MAX_PDF_PAGE_BYTES:,} bytes for a page "
                f"or {MAX_PDF_CONTENT_BYTES:,} for all pages, without its images."
            )


def _iter_outline(
    pdf: PdfReader, outline: Sequence[Any], parents: list[str]
) -> Iterator[tuple[int | None, list[str]]]:
    """Yield the page index and heading path of each bookmark. A nested list holds children."""
    headings = parents
    for entry in outline:
        if isinstance(entry, list):
            yield from _iter_outline(pdf, entry, headings)
        else:
            headings = [*parents, str(entry.title or "").replace("\0", "")]
            yield pdf.get_destination_page_number(entry), headings


def _split_page(text: str, section: str, outline: Sequence[list[str]]) -> list[tuple[str, str]]:
    """Split the `text` of a page into (section, text) pairs, at the lines that `outline` names.

    A heading that is not found starts where the one before it does, or at the top of the page.
    """
    sections, start = [], 0
    for headings in outline:
        title = r"\s*".join(map(re.escape, "".join(headings[-1].split())[:200]))
        match = title and re.compile(rf"(?im)^.{{0,15}}?{title}[ \t]*$").search(text, start)
        end = match.start() if match else start
        sections.append((section, text[start:end]))
        section, start = format_section(headings), end
    return [*sections, (section, text[start:])]


CONVERTERS: dict[str, Callable[[SourceFile], Iterator[DocumentPart]]] = {
    **dict.fromkeys((".md", ".markdown", ".txt"), partial(_convert_text, "markdown")),
    ".mdx": partial(_convert_text, "mdx"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _convert_html),
    ".docx": _convert_docx,
    ".pdf": _convert_pdf,
}
