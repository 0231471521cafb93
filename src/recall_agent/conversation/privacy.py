"""The privacy filter: keeps a thread's secrets and private messages out of memory."""

from collections.abc import Callable, Iterable

import regex
from langchain_core.messages import AnyMessage

from recall_agent.conversation.conversation import Conversation
from recall_agent.memory.extraction.quotes import mask_pasted_text
from recall_agent.memory.records import replace_surrogates
from recall_agent.memory.redaction import redact, secrets_in
from recall_agent.text.analyzer import extract_terms
from recall_agent.threads.metadata import TurnMetadata

# The two documented wordings, which need no model. The extraction model detects all others.
PRIVACY_REQUEST_PATTERN = regex.compile(
    r"(?i)(?:^|[.!?\n,;—–] ?| - )(?:please |this is )?"
    r"(?:do(?:n['’]t| not) remember this|off the record)(?: ?[:,;—–\n]| - |(?P<last>[.!]|\s*+$))"
)


def strip_private_text(text: str) -> str:
    """Return the part of a user's message that may be stored."""
    match = PRIVACY_REQUEST_PATTERN.search(mask_pasted_text(text))
    if not match:
        return text
    return "" if match["last"] is not None else text[: match.start() + bool(match.start())]


def build_redactor(conversation: Conversation) -> Callable[[str], str]:
    """Return a function that redacts secrets, including bare repeats of those in this thread."""
    if not conversation.settings.redact:
        return replace_surrogates
    requests = (turn[0] for turn in conversation.turns if TurnMetadata(turn[0]).has_secret)
    secrets = {secret for request in requests for secret in secrets_in(request.text)}
    return lambda text: redact(replace_surrogates(text), secrets)


def build_privacy_filter(conversation: Conversation) -> Callable[[str], str]:
    """Return a redactor that also empties any text with a distinctive term of a private message.

    A private message stays in the prompt, so the agent can repeat it in any later turn.
    """
    redact_text, terms = build_redactor(conversation), _find_private_terms(conversation)
    if not terms:
        return redact_text
    return lambda text: redact_text(text) if terms.isdisjoint(extract_terms(text)) else ""


def _extract_message_terms(messages: Iterable[AnyMessage]) -> set[str]:
    return {term for message in messages for term in extract_terms(message.text)}


def _find_private_terms(conversation: Conversation) -> set[str]:
    """Return the terms that occur in the thread's private requests, and in no other request."""
    requests = [turn[0] for turn in conversation.turns]
    texts = (
        PRIVACY_REQUEST_PATTERN.sub(" ", r.text) for r in requests if TurnMetadata(r).is_private
    )
    terms = {term for text in texts for term in extract_terms(text)}
    public = (request for request in requests if not TurnMetadata(request).is_private)
    return terms and terms - _extract_message_terms(public)
