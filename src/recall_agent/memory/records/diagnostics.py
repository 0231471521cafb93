"""What explains a turn: the claims that extraction rejected, and what retrieval left out."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from recall_agent.memory.records.base import BaseRecord, Id, LongText, ShortText
from recall_agent.memory.records.passages import derive_passage_id


class RejectedClaim(BaseRecord):
    """A claim that was not stored as the extraction model gave it. It is never retrieved."""

    REDACTED_FIELDS = ("claim",)

    kind: Literal["rejection"] = "rejection"
    thread: ShortText
    message_id: ShortText = Field(description="The user message that it was extracted from.")
    parts: list[int] = Field([], description="The parts of that message that the model was shown.")
    claim: LongText = Field(description="Its entity, key and value.")
    reason: LongText

    @property
    def source_ids(self) -> list[str]:
        return [
            derive_passage_id(self.thread, self.message_id, n) for n in sorted({0, *self.parts})
        ]

    @property
    def is_untrusted(self) -> bool:
        return True

    def build_index_fields(self) -> dict[str, Any]:
        return {"sources": self.source_ids}


class NearMiss(BaseModel):
    """A relevant record that did not fit in the token budget. It may since have been deleted."""

    id: Id
    score: float
