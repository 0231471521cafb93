"""Recognizes common formats that cannot be imported, so that the error can name them."""

from pathlib import Path
from typing import Any

from recall_agent.errors import InputError

UNSUPPORTED_DOCUMENTS = {
    ".doc": "Word 97",
    ".rtf": "RTF",
    ".odt": "OpenDocument",
    ".pages": "Pages",
    ".epub": "EPUB",
    ".rst": "reStructuredText",
    ".adoc": "AsciiDoc",
    ".tex": "LaTeX",
    ".ipynb": "Jupyter notebook",
    **dict.fromkeys((".ppt", ".pptx"), "PowerPoint"),
    **dict.fromkeys((".xls", ".xlsx"), "Excel"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".eml", ".mbox"), "email"),
}

_CONVERT = "Convert it to Markdown, HTML, DOCX or PDF, or to a chat log in JSON."
_UNPACK = "Unpack it, and import what it holds."
_DUMP_THREADS = "Save the threads from LangGraph's SDK as JSON, and import that."
_WRITE_LOG = "Convert it to a chat log, in which each message has a `role` and a `content`."

_FORMATS_BY_SUFFIX = {
    **{suffix: (name, _CONVERT) for suffix, name in UNSUPPORTED_DOCUMENTS.items()},
    **dict.fromkeys((".pckl", ".pkl", ".pickle"), ("Python pickle", _DUMP_THREADS)),
    ".af": ("Letta agent", _WRITE_LOG),
    ".parquet": ("Parquet", _WRITE_LOG),
    ".tar": ("tar", _UNPACK),
}
_FORMATS_BY_SIGNATURE = {
    b"SQLite format 3": ("SQLite", _DUMP_THREADS),
    b"%PDF-": ("PDF with no .pdf suffix", "Rename it."),
    b"\x1f\x8b": ("gzip", _UNPACK),
    b"\xfd7zXZ": ("xz", _UNPACK),
    b"7z\xbc\xaf": ("7-Zip", _UNPACK),
    b"\x89PNG": ("PNG", "Run OCR on it first."),
    b"\xff\xd8\xff": ("JPEG", "Run OCR on it first."),
}
# The normalized keys that identify an entry of each export.
_EXPORTS_BY_KEYS = {
    ("header", "title", "products"): "Google Takeout (Gemini)",
    ("textentities", "dateunixtime"): "Telegram",
    ("type", "user", "ts", "text"): "Slack",
    ("guild", "channel", "messages"): "Discord",
    ("sendername", "timestampms"): "Messenger",
}


def reject_unsupported_file(path: Path, head: bytes) -> None:
    """Raise `InputError` if the suffix of `path`, or its first bytes `head`, are unsupported."""
    by_signature = (
        v for signature, v in _FORMATS_BY_SIGNATURE.items() if head.startswith(signature)
    )
    if match := next(by_signature, None) or _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        name, remedy = match
        raise InputError(f"The format of {path.name}, {name}, is not supported. {remedy}")


def reject_unsupported_entry(fields: dict[str, Any]) -> None:
    """Raise `InputError` if `fields` is an entry of an export that is not supported."""
    for keys, name in _EXPORTS_BY_KEYS.items():
        if all(key in fields for key in keys):
            raise InputError(f"An export of {name} is not supported. {_WRITE_LOG}")
