"""Records the failures of memory during a turn. None of them prevents the reply."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum

from recall_agent.conversation.state import Update
from recall_agent.errors import RecallError
from recall_agent.telemetry import trace_stage
from recall_agent.threads.metadata import ThreadState

logger = logging.getLogger(__name__)


class Stage(StrEnum):
    """A part of a turn that can fail. The value starts its line in `memory_errors`."""

    RETRIEVAL = "Recall"
    STORAGE = "Storing"
    DELETION = "Forgetting"
    EXTRACTION = "Learning"
    EXTRACTION_BEFORE_DELETION = "Learning from the rest of the message"
    SUMMARIZATION = "Summarizing"
    EPISODE = "Recording the episode"
    REPLY = "Replying"


class FailureLog:
    """The failures in `state`, and those that one node adds."""

    def __init__(self, sanitize: Callable[[str], str], state: ThreadState) -> None:
        self._sanitize = sanitize
        self.messages: list[str] = list(state.get("memory_errors", []))
        self.stages: list[str] = list(state.get("failed_stages", []))

    @contextmanager
    def capture(self, stage: Stage) -> Iterator[None]:
        """Log and record any exception, instead of raising it. This is the only broad catch."""
        try:
            with trace_stage(f"turn.{stage.name.lower()}"):
                yield
        except Exception as error:
            cause = self._sanitize(str(error) or type(error).__name__)
            logger.warning(
                "%s failed: %s", stage, cause, exc_info=not isinstance(error, RecallError)
            )
            self.add(stage, cause)

    def add(self, stage: Stage, cause: str) -> None:
        self.messages.append(f"{stage} failed: {cause}")
        self.stages.append(stage.value)

    def build_update(self) -> Update:
        return {"memory_errors": self.messages, "failed_stages": self.stages}
