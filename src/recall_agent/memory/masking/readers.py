"""Masks a value that is deleted from a space in the replies of the users who were shown it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from recall_agent.errors import RecallError
from recall_agent.memory.masking.masks import (
    DeletedValues,
    SpaceOrigin,
    apply_masks,
    build_masks,
    get_mask_lock,
)
from recall_agent.memory.records import Fact, Record, TurnRecord
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.links import (
    has_unlinked_records,
    list_reader_keys,
    list_user_keys,
    load_owner_name,
)

REASON = "deleted from a space"

logger = logging.getLogger(__name__)


def mask_space_readers(
    space: RecordRepository, deleted: Sequence[Record], values: DeletedValues | None = None
) -> None:
    """Mask `values`, or else those of the facts in `deleted`. Call it before deleting them."""
    if not deleted:
        return
    if values is None:
        values = DeletedValues()
        values.add_facts(record for record in deleted if isinstance(record, Fact))
    reader_keys = set(list_reader_keys(space))
    # Earlier releases linked no readers, so any user may have been shown one of their records.
    predates_links = has_unlinked_records(space, [record.id for record in deleted])
    for key in list_user_keys(space) if predates_links else reader_keys:
        try:
            if (user_id := load_owner_name(space, key)) is not None:
                reader = replace(space, user_id=user_id, space=None, tombstoned_ids=[])
                origin = SpaceOrigin(predates_links, is_known_reader=key in reader_keys)
                with get_mask_lock(reader):
                    _mask_reader(reader, deleted, values, origin)
        except RecallError as error:
            # One unusable memory must not block another user's deletion or erasure.
            logger.warning("The replies in collection %s were not masked: %s", key, error)


def _mask_reader(
    reader: RecordRepository, deleted: Sequence[Record], values: DeletedValues, origin: SpaceOrigin
) -> None:
    masks = build_masks(reader, deleted, values, origin)
    # Even if no reply repeats a record, the thread's checkpoints hold what it was shown.
    shown_ids = {id for turn in reader.scan(TurnRecord) for id in turn.shown}
    linked_ids = [record.id for record in deleted if record.id in shown_ids]
    if linked_ids or masks.records or masks.deleted:
        intent = reader.write_deletion_intent(masks.deleted, REASON, linked_ids=linked_ids)
        reader.write_tombstones(masks.deleted, REASON)
        apply_masks(reader, intent, masks, intent.ids)
        reader.pending_purges.setdefault(reader.user_id, []).append(intent.id)
