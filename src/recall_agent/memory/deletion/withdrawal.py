"""Withdraws a deleted fact's copies from spaces, later if a space is corrupt or unreachable."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from recall_agent.errors import CorruptionError, StorageError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.records import AuditEntry, Fact, normalize_name
from recall_agent.memory.records.audit import hash_content
from recall_agent.memory.records.facts import get_canonical_key
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import (
    iter_contributions_by_space,
    remove_attribution,
    withdraw_facts,
    withdraw_shared_facts,
)

logger = logging.getLogger(__name__)


def withdraw_copies(user: RecordRepository, facts: Sequence[Fact]) -> bool:
    """Withdraw the copies of `facts`. Return False if a space could not be read or written."""
    try:
        return withdraw_shared_facts(user, facts)
    except StorageError as error:
        logger.warning("A space may still hold a deleted fact, and is tried again later: %s", error)
        return False


def hash_facts(user: RecordRepository, facts: Iterable[Fact]) -> list[str]:
    """Return the hashes by which `retry_withdrawal` recognizes a copy that names no source."""
    return sorted({_hash_fact(user, fact.entity, fact) for fact in facts})


def retry_withdrawal(user: RecordRepository, intent: AuditEntry) -> bool:
    """Withdraw the copies of the facts of `intent`. Return False if a space is still unreadable."""
    errors = list[CorruptionError]()

    def is_copy(contribution: Fact) -> bool:
        if contribution.shared_from in intent.linked_ids:
            return True
        if contribution.shared_from or contribution.at > intent.at:
            return False
        entity = remove_attribution(contribution).entity
        names = {contribution.entity, entity, resolve_entity(user, entity)}
        return any(_hash_fact(user, name, contribution) in intent.shared_hashes for name in names)

    with suppress(StorageError):
        for space, contributions in iter_contributions_by_space(user, errors.append):
            withdraw_facts(space, [*filter(is_copy, contributions)])
        return not errors
    return False


def _hash_fact(user: RecordRepository, entity: str, fact: Fact) -> str:
    parts = normalize_name(entity), get_canonical_key(fact.key), fact.normalized_value
    return hash_content(user.key, "\n".join(parts))
