"""Decides whether a reply repeats an untrusted memory that its turn was shown."""

from collections.abc import Iterable

import regex

from recall_agent.conversation.conversation import Conversation
from recall_agent.text.analyzer import extract_terms
from recall_agent.threads.metadata import get_message_text, update_message_metadata

RECALLED_SOURCE = "memory"
# Shorter stems are mostly everyday words, of which any two texts can share one.
MIN_DISTINCTIVE_TERM_LENGTH = 6

_MID_SENTENCE_NAME = regex.compile(r"(?<=[\p{Ll},] )\p{Lu}\w+")


def label_repeated_content(conversation: Conversation) -> Conversation:
    """Label the turn as untrusted if a reply or a tool call repeats an untrusted item.

    Terms of the user's own messages in the thread, and of the trusted memories, do not count.
    """
    items = conversation.state.get("untrusted_items", [])
    sources = conversation.turn_metadata.untrusted_sources
    if not items or RECALLED_SOURCE in sources:
        return conversation
    replies = (message for message in conversation.turn if message.type == "ai")
    terms = {term for reply in replies for term in extract_terms(get_message_text(reply))}
    if terms:
        terms -= {term for turn in conversation.turns for term in extract_terms(turn[0].text)}
        shown = f"{conversation.state.get('profile', '')}\n{conversation.state.get('recalled', '')}"
        for item in items:
            shown = shown.replace(item, "")
        terms -= set(extract_terms(shown))
    if not (terms and repeats_distinctive_terms(terms, items)):
        return conversation
    request = update_message_metadata(conversation.request, origins=[*sources, RECALLED_SOURCE])
    return conversation.with_updates([request])


def repeats_distinctive_terms(terms: set[str], texts: Iterable[str]) -> bool:
    """Return whether `terms` has two terms of one of `texts`, or a long one, a name or a number."""
    for text in texts:
        shared = terms.intersection(extract_terms(text))
        names = extract_terms(" ".join(_MID_SENTENCE_NAME.findall(text)))
        if len(shared) > 1 or any(
            len(term) >= MIN_DISTINCTIVE_TERM_LENGTH or term in names or any(map(str.isdigit, term))
            for term in shared
        ):
            return True
    return False
