"""Decides whether a claim's value is the user's own, or adopted from untrusted content."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from recall_agent.memory.extraction.quantities import find_numbers, remove_numbers
from recall_agent.memory.extraction.quotes import SourceMessage, mask_pasted_text
from recall_agent.memory.extraction.schema import Claim
from recall_agent.memory.extraction.tokens import TokenSet
from recall_agent.memory.records import Fact

# A task is usually named in the words of the reply that did it, so a few may be untrusted.
MAX_ADOPTED_TASK_WORDS = 2


@dataclass(frozen=True)
class TrustContext:
    """The text that the extraction model was shown, by who wrote it.

    A word or number is adopted if it occurs in `untrusted_text` and not in `user_text`.
    """

    user_text: str
    untrusted_text: str
    untrusted_reply: str
    """The part of `untrusted_text` that the claim's message answers."""

    @classmethod
    def build(
        cls,
        message: SourceMessage,
        batch: Sequence[SourceMessage],
        user_texts: Sequence[str],
        untrusted_texts: Sequence[str],
    ) -> Self:
        """Add the messages of `batch`, with their history, to the given texts."""
        history = {m.first.id: m for source in batch for m in source.history}.values()
        requests = (m for m in history if m.first.role == "user" and not m.first.is_untrusted)
        own_texts = [*(m.masked_text for m in batch), *(mask_pasted_text(m.text) for m in requests)]
        return cls(
            "\n".join([*user_texts, *own_texts]),
            "\n".join([*untrusted_texts, *(m.text for m in history if m.first.is_untrusted)]),
            "\n".join(m.text for m in message.preceding_replies if m.first.is_untrusted),
        )

    def find_inherited_tokens(self, value: str, replaced: Fact | None) -> TokenSet:
        """Return the tokens of `value` that `replaced` has, and no user message."""
        replaced_tokens = TokenSet.from_text(replaced.value if replaced else "")
        return self._find_unstated_tokens(value).intersect(replaced_tokens)

    def is_adopted(
        self, claim: Claim, value: str, replaced: Fact | None, *, is_agreement_only: bool
    ) -> bool:
        """Return whether `value`, or the quantity or task of `claim`, has an adopted part."""
        if not self.untrusted_text:
            return False
        untrusted = TokenSet.from_text(self.untrusted_text)
        # In "now it is 100 mg" the drug's name is still user text, even if a tool repeated it.
        inherited = self.find_inherited_tokens(value, replaced)
        if (self._find_unstated_tokens(value) - inherited).intersect(untrusted):
            return True
        # A bare "ok" to a tool's claim that the fact has ended is not the user's statement.
        if is_agreement_only and inherited.intersect(TokenSet.from_text(self.untrusted_reply)):
            return True
        task_words = self._find_unstated_tokens(claim.applies_to).intersect(untrusted).words
        if len(task_words) > MAX_ADOPTED_TASK_WORDS:
            return True
        if claim.quantity is None or (replaced and replaced.quantity == claim.quantity):
            return False
        return abs(claim.quantity) in find_numbers(self.untrusted_text) - find_numbers(
            self.user_text
        )

    def _find_unstated_tokens(self, text: str) -> TokenSet:
        tokens = TokenSet.from_text(text, keep_stop_words=False)
        unstated = TokenSet.from_text(remove_numbers(text, find_numbers(self.user_text)))
        return unstated.intersect(tokens) - TokenSet.from_text(self.user_text)
