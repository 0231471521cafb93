"""Stores and lists episodes (each turn's task and outcome) and thread summaries."""

from recall_agent.memory.records import Bookmark, Episode, Fact, Passage, validate_model
from recall_agent.memory.repository import RecordRepository


def record_episode(
    repository: RecordRepository, episode: Episode, bookmark: Bookmark | None = None
) -> bool:
    """Store `episode` and `bookmark`, and increment `uses` of each fact in `episode.shown`.

    Returns False if the episode was not stored, because it or a source message is deleted.
    """
    records: list[Episode | Bookmark] = [episode, bookmark] if bookmark else [episode]
    if not repository.get(Passage, episode.source_ids[:1]):
        return False
    written = repository.add(records, "a turn ended", overwrite=True, require_sources=True)
    if episode.id not in {record.id for record in written}:
        repository.delete(written, "its turn was forgotten")
        return False
    facts = repository.get(Fact, episode.shown)
    repository.update([(f, f.model_copy(update={"uses": f.uses + 1})) for f in facts], None)
    return True


def add_feedback(
    repository: RecordRepository,
    episode_id: str,
    *,
    success: bool | None = None,
    text: str = "",
    lesson: str = "",
) -> Episode:
    """Update and return an episode. An argument that is None or empty leaves its field as is."""
    episode = repository.get_one(Episode, episode_id)
    fields = {"success": success, "feedback": text or None, "lesson": lesson or None}
    changes = {field: value for field, value in fields.items() if value is not None}
    updated = validate_model(Episode, **(episode.model_dump() | changes))
    repository.add([updated], "feedback on a task", overwrite=True)
    return repository.get_one(Episode, episode_id)


def list_episodes(
    repository: RecordRepository, *, success: bool | None = None, tag: str | None = None
) -> list[Episode]:
    """Return the episodes that have steps, a lesson or a success status, newest first."""
    return sorted(repository.find_episodes(success, tag), key=lambda e: e.at, reverse=True)
