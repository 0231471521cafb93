"""Describes a message's images and files, and estimates their tokens as providers count them."""

from base64 import b64decode
from dataclasses import dataclass
from io import BytesIO
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from langchain_core.messages import AnyMessage

from recall_agent.text.token_count import CHARACTERS_PER_TOKEN, count_tokens, truncate_text

# Providers downscale an image, and read each page of a PDF as its text and an image.
IMAGE_TOKENS = 1_600
PDF_PAGE_TOKENS = 2_000
# About 32 tokens per second of compressed audio, and 260 per second of video.
MEDIA_BYTES_PER_TOKEN = 500
MAX_LABEL_TOKENS = 50

_ATTACHMENT_TYPES = {"image", "audio", "video", "file", "text-plain", "media"}


@dataclass(frozen=True)
class Attachment:
    """An image or a file. `base64` and `text` are both empty if it is given by URL or id."""

    kind: str
    name: str
    mime_type: str
    base64: str
    text: str


def list_attachments(message: AnyMessage) -> list[Attachment]:
    """Return the attachments of `message`, in any provider's format."""
    if isinstance(message.content, str):
        return []
    blocks: list[Any] = message.content_blocks
    unwrapped = (block["value"] if block["type"] == "non_standard" else block for block in blocks)
    return [_parse_block(block) for block in unwrapped if block.get("type") in _ATTACHMENT_TYPES]


def _parse_block(block: dict[str, Any]) -> Attachment:
    fields = block
    for key in ("extras", "metadata"):
        if isinstance(nested := fields.get(key), dict):
            fields = nested | fields

    def get_field(*keys: str) -> str:
        return next((fields[key] for key in keys if isinstance(fields.get(key), str)), "")

    return Attachment(
        kind=block["type"],
        name=get_field("filename", "name", "title"),
        mime_type=get_field("mime_type", "mimeType"),
        base64=get_field("base64", "data"),
        text=get_field("text"),
    )


def format_attachments(message: AnyMessage) -> list[str]:
    """Return a line with each attachment's name and type. An unnamed image has none."""
    labels = (
        f"{attachment.name} ({attachment.mime_type or attachment.kind})"
        for attachment in list_attachments(message)
        if attachment.name or attachment.kind != "image"
    )
    return [
        f"[Attachment: {truncate_text(' '.join(label.split()), MAX_LABEL_TOKENS)}]"
        for label in labels
    ]


def count_attachment_tokens(message: AnyMessage) -> int:
    return sum(map(_estimate_tokens, list_attachments(message)))


def _estimate_tokens(attachment: Attachment) -> int:
    category = attachment.mime_type.partition("/")[0] or attachment.kind
    byte_count = len(attachment.base64) * 3 // 4
    if attachment.text:
        return count_tokens(attachment.text)
    if category == "image":
        return IMAGE_TOKENS
    if byte_count and category in ("audio", "video"):
        return byte_count // MEDIA_BYTES_PER_TOKEN
    if byte_count and category == "text":
        return byte_count // CHARACTERS_PER_TOKEN
    is_pdf = byte_count and attachment.mime_type == "application/pdf"
    return PDF_PAGE_TOKENS * (_count_pdf_pages(attachment.base64) if is_pdf else 1)


@cached(LRUCache(maxsize=256), key=hash, lock=Lock())
def _count_pdf_pages(base64: str) -> int:
    """Return the page count, or 1 for an unreadable file, which the provider then reports."""
    from pypdf import PdfReader

    try:
        return len(PdfReader(BytesIO(b64decode(base64))).pages)
    except Exception:  # noqa: BLE001 - On a corrupt file, pypdf raises exceptions of many types.
        return 1
