"""The extraction queue: selects batches of pending passages, and loads their context."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from recall_agent.memory.extraction.known_facts import (
    KNOWN_FACTS_PER_SEARCH,
    load_known_items,
    load_space_facts,
)
from recall_agent.memory.extraction.quotes import SourceMessage, StoredMessage
from recall_agent.memory.messages import load_message_parts, load_passages
from recall_agent.memory.records import (
    Episode,
    Fact,
    Message,
    Passage,
    derive_passage_id,
    derive_position_key,
)
from recall_agent.memory.records.passages import DEAD_LETTERED, PENDING, PROCESSED
from recall_agent.memory.repository import RecordRepository

MAX_BATCH_LENGTH = 4_000
MAX_BATCH_PASSAGES = 24
MAX_EXTRACTION_FAILURES = 2
MAX_HISTORY_PASSAGES, MAX_HISTORY_MESSAGES = 16, 4
MAX_STEPS = 20


@dataclass(frozen=True)
class TurnContext:
    """The turn that runs an extraction. The default is for one outside any turn."""

    thread: str = ""
    episode: Episode | None = None
    """Its steps are shown, for a lesson."""
    spaces: Sequence[str] = ()
    writable_spaces: Sequence[str] = ()

    def can_share(self, space: str, fact: Fact) -> bool:
        """Return whether `fact` was stated in this thread, and `space` is writable."""
        is_from_this_thread = fact.source is not None and fact.source.thread == self.thread
        return is_from_this_thread and space in self.writable_spaces


@dataclass(frozen=True)
class ExtractionBatch:
    """All that the extraction model is shown in one call."""

    messages: list[SourceMessage]
    known: list[Fact]
    series_keys: Sequence[str] = ()
    space_by_fact_id: Mapping[str, str] = field(default_factory=dict)
    """The name of the space of each fact in `known` that is not in the user's own memory."""
    turn: TurnContext = field(default_factory=TurnContext)

    @property
    def passages(self) -> list[Passage]:
        return [passage for message in self.messages for passage in message.passages]

    def format_steps(self) -> list[str]:
        """Return the prompt entries for the turn's tool calls and outcome, without results."""
        episode = self.turn.episode
        if not (episode and episode.steps):
            return []
        steps = (
            f"Step: {step.tool} {step.arguments} {'ran' if step.ok else f'failed: {step.error}'}"
            for step in episode.steps[-MAX_STEPS:]
        )
        return [*steps, f"Outcome: {episode.outcome}"]

    def list_untrusted_texts(self, replaced: Fact | None) -> list[str]:
        """Return the untrusted content outside the messages, except the fact `replaced`."""
        texts = [fact.value for fact in self.known if fact.is_untrusted and fact is not replaced]
        episode = self.turn.episode
        if episode and episode.is_untrusted and episode.steps:
            texts += [episode.outcome, *(f"{s.arguments} {s.error}" for s in episode.steps)]
        return texts


def load_newest_batch(
    repository: RecordRepository, turn: TurnContext, *, force: bool = False
) -> ExtractionBatch | None:
    """Load a turn's batch: the newest pending passages, up to the batch limits.

    Returns None until `learn_every` messages (one if `force`) or `MAX_BATCH_PASSAGES` passages
    are pending. The known facts include those of the spaces that `turn` can write to.
    """
    pending = repository.find_newest_pending_passages(MAX_BATCH_PASSAGES)
    if not (batch := _load_batch_if_due(repository, pending, force)):
        return None
    text = _get_search_text(batch.passages)
    facts, spaces = load_space_facts(repository, turn.writable_spaces, text, batch.known)
    return replace(batch, known=[*batch.known, *facts], space_by_fact_id=spaces, turn=turn)


def load_priority_batch(
    repository: RecordRepository, messages: Sequence[Message]
) -> ExtractionBatch | None:
    """Load a batch that starts with the pending passages of `messages`, whatever their time.

    The newest other pending passages fill it. Returns None if none of `messages` is pending.
    """
    own = [p for p in load_passages(repository, messages) if p.status == PENDING and not p.hidden]
    if not own:
        return None
    newest = repository.find_newest_pending_passages(MAX_BATCH_PASSAGES)
    pending = {passage.id: passage for passage in (*sorted(own, key=_get_sort_key), *newest)}
    return _load_batch_if_due(repository, list(pending.values())[:MAX_BATCH_PASSAGES], force=False)


def _load_batch_if_due(
    repository: RecordRepository, pending: Sequence[Passage], force: bool
) -> ExtractionBatch | None:
    message_keys = {(passage.thread, passage.message_id) for passage in pending}
    min_message_count = 1 if force else repository.settings.learn_every
    is_due = len(message_keys) >= min_message_count or len(pending) == MAX_BATCH_PASSAGES
    return _load_batch_context(repository, next(_split_into_batches(pending))) if is_due else None


def list_backlog(repository: RecordRepository) -> list[list[str]]:
    """Return the ids of all unprocessed passages in batches, oldest first.

    Each passage that has failed before gets a batch of its own, after the others.
    """
    backlog = sorted(repository.find_unprocessed_passages(), key=_get_sort_key)
    batches = list(_split_into_batches([passage for passage in backlog if not passage.failures]))
    batches += [[passage] for passage in backlog if passage.failures]
    return [[passage.id for passage in batch] for batch in batches]


def load_batch(repository: RecordRepository, ids: Sequence[str]) -> ExtractionBatch | None:
    """Load the passages in `ids` that are not yet processed. Return None if there are none."""
    passages = [p for p in repository.get(Passage, ids) if p.status != PROCESSED]
    return _load_batch_context(repository, passages) if passages else None


def load_message_batch(
    repository: RecordRepository, thread: str, message_id: str
) -> ExtractionBatch:
    """Load one user message, processed or not. The batch is empty if there is no such message."""
    first = repository.get(Passage, [derive_passage_id(thread, message_id)])
    passages = load_message_parts(
        repository, (p for p in first if p.role == "user" and not p.from_tool)
    )
    return _load_batch_context(repository, passages) if passages else ExtractionBatch([], [])


def mark_processed(repository: RecordRepository, batch: ExtractionBatch) -> None:
    changes = [(p, p.model_copy(update={"status": PROCESSED})) for p in batch.passages]
    repository.update(changes, None)


def record_failure(repository: RecordRepository, batch: ExtractionBatch) -> None:
    """Increment the failure count of each passage in `batch`.

    At `MAX_EXTRACTION_FAILURES` a passage is dead-lettered, so that it does not block the queue.
    """
    changes = []
    for passage in batch.passages:
        failures = passage.failures + 1
        status = DEAD_LETTERED if failures >= MAX_EXTRACTION_FAILURES else PENDING
        updated = passage.model_copy(update={"failures": failures, "status": status})
        changes.append((passage, updated))
    repository.update(changes, None)


def _get_sort_key(passage: Passage) -> tuple[object, ...]:
    return passage.at, passage.thread, passage.position


def _split_into_batches(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    for passage in passages:
        length = sum(len(p.text) for p in (*batch, passage))
        if batch and (length > MAX_BATCH_LENGTH or len(batch) == MAX_BATCH_PASSAGES):
            yield batch
            batch = []
        batch.append(passage)
    if batch:
        yield batch


def _group_by_message(passages: Iterable[Passage]) -> list[list[Passage]]:
    return [list(group) for _, group in groupby(passages, lambda p: (p.thread, p.message_id))]


def _derive_history_keys(first: Passage) -> list[str]:
    """Return the position keys of the passages before the message that `first` belongs to."""
    start = first.position - first.part
    return [
        derive_position_key(first.thread, position)
        for position in range(max(start - MAX_HISTORY_PASSAGES, 0), start)
    ]


def _load_batch_context(
    repository: RecordRepository, passages: Sequence[Passage]
) -> ExtractionBatch:
    messages = _group_by_message(sorted(passages, key=_get_sort_key))
    text = _get_search_text(passage for message in messages for passage in message)
    history_keys = {key for first, *_ in messages for key in _derive_history_keys(first)}
    threads = {passage.thread for passage in passages}
    known_facts, history = repository.load_extraction_context(
        text, threads, history_keys, KNOWN_FACTS_PER_SEARCH
    )
    passages_by_key = {passage.position_key: passage for passage in history}
    sources = [_load_source_message(repository, message, passages_by_key) for message in messages]
    items, series_keys = load_known_items(repository, text, messages[0][0].at)
    known = {fact.id: fact for fact in (*known_facts, *items)}
    return ExtractionBatch(sources, list(known.values()), series_keys)


def _get_search_text(passages: Iterable[Passage]) -> str:
    return " ".join(passage.text for passage in passages)[-MAX_BATCH_LENGTH:]


def _load_source_message(
    repository: RecordRepository, passages: list[Passage], passages_by_key: dict[str, Passage]
) -> SourceMessage:
    first = passages[0]
    preceding = (passages_by_key[k] for k in _derive_history_keys(first) if k in passages_by_key)
    # As context, a dead-lettered message would make every later batch fail too.
    history = _group_by_message(passage for passage in preceding if passage.status != DEAD_LETTERED)
    ids = [derive_passage_id(first.thread, first.message_id, part) for part in range(first.part)]
    parts = sorted(repository.get(Passage, ids), key=lambda p: p.part)
    # A tool loop can have many replies. The request that they answer is always kept.
    requests = [message for message in history if message[0].role == "user"][-1:]
    recent = history[-MAX_HISTORY_MESSAGES:]
    messages = [StoredMessage(m) for m in history if m in requests or m in recent]
    return SourceMessage(passages, messages, "".join(part.text for part in parts))
