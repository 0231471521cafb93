"""Migrates the vectors of a user or space to the configured embedder."""

from itertools import batched

from recall_agent.memory.records import (
    CONTENT_TYPES,
    BaseRecord,
    get_current_time,
    to_sort_time,
    validate_format,
)
from recall_agent.memory.records.base import ProgressCallback
from recall_agent.memory.repository import PAGE_SIZE, RecordRepository


def reembed(repository: RecordRepository, on_progress: ProgressCallback | None = None) -> int:
    """Embed every record with the configured embedder, and return the number embedded.

    The old vectors stay in use until the new ones are complete, so an interruption loses no data.
    """
    header, name = repository.load_header(), repository.configured_embedder.name
    validate_format(header)
    retired = {header.get("embedder", name), *header.get("retired", [])} - {name}
    if not retired:
        return 0
    started_at = to_sort_time(get_current_time())
    repository.prepare_vectors()
    total_count = repository.count_records(
        *(record_type.get_kind() for record_type in CONTENT_TYPES)
    )
    records = (record for record_type in CONTENT_TYPES for record in repository.scan(record_type))
    scanned_count = embedded_count = 0
    for batch in batched(records, PAGE_SIZE):
        embedded_count += repository.add_vectors(batch)
        scanned_count += len(batch)
        if on_progress:
            on_progress("Embedding", scanned_count, total_count)
    repository.update_header(embedder=name, retired=[*retired])
    # Embed the records that a process with the old embedder wrote before the header update.
    for entry in repository.scan_audit_log(after=started_at - 1):
        repository.add_vectors(repository.get(BaseRecord, entry.ids))
    for retired_name in retired:
        repository.drop_vectors(retired_name)
    repository.update_header(retired=[])
    return embedded_count
