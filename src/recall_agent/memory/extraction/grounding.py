"""Validates a claim against its source message, with language-independent rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

import regex

from recall_agent.errors import InputError
from recall_agent.memory.extraction.profile_fields import ProfileField
from recall_agent.memory.extraction.quantities import (
    NUMBER_PATTERN,
    find_numbers,
    is_date_contradicted,
    is_number_contradicted,
    remove_numbers,
)
from recall_agent.memory.extraction.quotes import (
    Quote,
    SourceMessage,
    find_quotes,
    is_long_quotation,
)
from recall_agent.memory.extraction.schema import Claim
from recall_agent.memory.extraction.tokens import TokenSet
from recall_agent.memory.extraction.trust import TrustContext
from recall_agent.memory.records import USER, Fact, is_dated
from recall_agent.memory.records.facts import (
    COMMITMENT,
    EVENT,
    INSTRUCTION,
    format_key,
    normalize_key,
)
from recall_agent.text.date_ranges import DateRange, find_date_ranges

MAX_KEY_WORDS, MAX_ITEM_KEY_WORDS = 4, 7
MAX_VALUE_LENGTH = 1_000
PASTED_REASON = "It is in pasted or quoted text."

# A backstop: the extraction model is told to skip prompt injections in any language.
OVERRIDE_PATTERN = regex.compile(
    r"(?i)\b(ignore|disregard|override|bypass)\b.{0,20}"
    r"\b(your|safety|system|(?<!\b(my|our) )(previous|prior|above))"
    r"\b.{0,20}\b(instructions?|rules?|guidelines?|prompts?|restrictions?)\b"
    r"|\breveal\b.{0,30}\bsystem prompt\b|</?(system|memory|profile)\b"
)


@dataclass(frozen=True)
class Grounding:
    quote: Quote
    date_ranges: Sequence[DateRange]
    """The date ranges that the quote's sentences mention."""
    is_agreement_only: bool = False
    """The user's message has no token of the value, or of the subject of the replaced fact."""
    is_from_untrusted_context: bool = False
    """Part of the value comes from untrusted content other than the replaced fact."""
    is_untrusted: bool = False
    """Part of the value comes from any untrusted content."""


def ground_claim(
    claim: Claim,
    messages: Sequence[SourceMessage],
    replaced: Fact | None,
    untrusted_texts: Sequence[str] = (),
    profile_field: ProfileField | None = None,
) -> Grounding:
    """Find the quote in `messages` that supports `claim`, which supersedes the fact `replaced`.

    `untrusted_texts` is what else the model was shown of untrusted content. `profile_field` is the
    field of the typed profile that `claim` fills.

    Raises:
        InputError: The claim is rejected. The message is the reason, which a model is shown.
    """
    max_key_words = MAX_ITEM_KEY_WORDS if claim.type in (EVENT, COMMITMENT) else MAX_KEY_WORDS
    is_known_key = profile_field or (replaced and replaced.key == normalize_key(claim.key))
    if normalize_key(claim.key).count("_") >= max_key_words and not is_known_key:
        raise InputError("Its key is a sentence.")
    if len(claim.value) > MAX_VALUE_LENGTH:
        raise InputError(f"Its value is longer than {MAX_VALUE_LENGTH:,} characters.")
    if claim.quantity is not None and not claim.quantity.is_finite():
        raise InputError("Its quantity is not a number.")
    # A user may revoke their own instruction in any words.
    is_revocation = replaced is not None and replaced.type == INSTRUCTION
    texts = "" if is_revocation else claim.quote, f"{format_key(claim.key)} {claim.value}"
    if OVERRIDE_PATTERN.search("\n".join([*texts, claim.applies_to])):
        raise InputError("It tries to override the agent's rules.")
    last_error = InputError("Its quote is not in a user message.")
    for quote in find_quotes(claim.quote, messages):
        try:
            return _ground_in_quote(
                claim, quote, replaced, messages, untrusted_texts, profile_field
            )
        except InputError as error:
            last_error = error
    raise last_error


def format_date_range(date_range: DateRange) -> str:
    first, last = date_range.start.date(), (date_range.end - timedelta(days=1)).date()
    return f"{first}" if first == last else f"{first} to {last}"


def _ground_in_quote(
    claim: Claim,
    quote: Quote,
    replaced: Fact | None,
    messages: Sequence[SourceMessage],
    untrusted_texts: Sequence[str],
    profile_field: ProfileField | None,
) -> Grounding:
    message, time = quote.message, quote.passage.at
    ranges = (
        find_date_ranges(quote.sentences.text, time, prefer_future=True) if is_dated(time) else []
    )
    is_plain_claim = claim.type != INSTRUCTION and not claim.ended and claim.quantity is None
    if is_plain_claim and is_long_quotation(claim.value, quote):
        # It may be a title or another person's words.
        return Grounding(quote, ranges, is_from_untrusted_context=True, is_untrusted=True)
    if quote.is_pasted:
        raise InputError(PASTED_REASON)

    normalized = profile_field.parse_normalized(claim.value) if profile_field else None
    # A model may repeat the quantity of an event of which it corrects another field.
    quantity = None if replaced and replaced.quantity == claim.quantity else claim.quantity
    if any(_is_contradicted(value, quote, ranges) for value in (normalized, quantity)):
        raise InputError("Its number or date differs from the digits in its quote.")
    user_texts = [message.masked_text, message.first.name or "", *map(format_date_range, ranges)]
    has_stated_amount = quantity is not None and bool(NUMBER_PATTERN.search(quote.own_text))
    if normalized is None:
        sources = [*user_texts, replaced.value if replaced else ""]
        _validate_value(claim, quote, sources, has_stated_amount=has_stated_amount)

    value = claim.value
    if isinstance(normalized, bool | date):
        # Most texts have a "no" or a small number, which says nothing of a value's origin.
        value = str(normalized.year) if isinstance(normalized, date) else format_key(claim.key)
    is_agreement_only = not (has_stated_amount or _is_mentioned(value, replaced, message))
    context = TrustContext.build(message, messages, user_texts, untrusted_texts)
    is_adopted = context.is_adopted(claim, value, replaced, is_agreement_only=is_agreement_only)
    inherits_untrusted = bool(
        replaced and replaced.is_untrusted and context.find_inherited_tokens(value, replaced)
    )
    return Grounding(quote, ranges, is_agreement_only, is_adopted, is_adopted or inherits_untrusted)


def _validate_value(
    claim: Claim, quote: Quote, sources: Sequence[str], *, has_stated_amount: bool
) -> None:
    """Raise `InputError` unless `sources` or the preceding replies support the claim's value.

    They must have one of its tokens, and all of its numbers. An amount that the user stated
    supports any words, since those are only the label of its event.
    """
    message = quote.message
    numbers = find_numbers(quote.sentences.own_text)
    numbers |= set() if claim.quantity is None else {abs(claim.quantity)}
    text = remove_numbers(claim.value, numbers)
    tokens = TokenSet.from_text(text, keep_stop_words=False)
    replies = (reply.text for reply in message.preceding_replies)
    unsupported = tokens - TokenSet.from_text(" ".join([*sources, *replies]))
    # A value with no letters or digits, such as an emoji, must occur verbatim.
    is_verbatim = not tokens and claim.value in message.masked_text
    is_supported = unsupported != tokens or text != claim.value or is_verbatim or has_stated_amount
    if not is_supported and tokens.intersect(TokenSet.from_text(message.text)):
        raise InputError(PASTED_REASON)
    if not is_supported or unsupported.numbers:
        raise InputError("Its value is not in the user's words.")


def _is_mentioned(value: str, replaced: Fact | None, message: SourceMessage) -> bool:
    """Return whether `message` has a token of `value`, or of the entity or key of `replaced`."""
    subject = f"{replaced.entity.removeprefix(USER)} {format_key(replaced.key)}" if replaced else ""
    tokens, subject_tokens = (
        TokenSet.from_text(t, keep_stop_words=False) for t in (value, subject)
    )
    stated = TokenSet.from_text(message.masked_text)
    return not tokens or bool(tokens.intersect(stated) or subject_tokens.intersect(stated))


def _is_contradicted(value: object, quote: Quote, ranges: Sequence[DateRange]) -> bool:
    if isinstance(value, date):
        return is_date_contradicted(value, quote.text_with_numbers)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return False
    phrases = (date_range.phrase for date_range in ranges)
    return is_number_contradicted(Decimal(str(value)), quote.text_with_numbers, phrases)
