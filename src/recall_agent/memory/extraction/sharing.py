"""Copies a user's fact to a space, and keeps the copy current when the fact changes."""

from collections.abc import Collection, Container
from contextlib import suppress
from dataclasses import replace

from recall_agent.errors import InputError, RecallError
from recall_agent.memory.deletion.execution import resume_interrupted_deletions
from recall_agent.memory.facts.normalization import FIELDS_BY_TYPE, format_fact_text
from recall_agent.memory.facts.operations import build_untrusted_fact
from recall_agent.memory.records import MAX_TEXT_LENGTH, Fact, derive_id, get_current_time
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import (
    add_contribution,
    attribute_to_author,
    iter_contributions_by_space,
    open_space,
)

_COPIED_FIELDS = {
    *("many", "negative", "confirmed", "expires_at", "since", "item_id", "all_day"),
    *(name for names in FIELDS_BY_TYPE.values() for name in names),
}
# Hashed into stored ids. A change would break tombstones.
_ENDING_ID_PREFIX = "shared ending"

SharedFact = tuple[str, Fact]
"""The name of a space, and a fact in it."""


def share_fact(
    user: RecordRepository, space_name: str, fact: Fact, replaced: Fact | None = None
) -> Fact:
    """Contribute a copy of the user's `fact` to a space, where it supersedes `replaced`.

    Raises:
        InputError: `fact` is an instruction or was deleted, or `user` may not change `replaced`.
    """
    if (
        replaced
        and replaced.author != user.user_id
        and (replaced.author is None or replaced.is_about_author)
    ):
        raise InputError("A member cannot change an operator's fact, or one about another member.")
    space = _open_space_for_write(user, space_name, fact)
    value = fact.retracts if fact.negative else fact.value
    fields = fact.model_dump(include=_COPIED_FIELDS) | {"shared_from": fact.id}
    copy = build_untrusted_fact(space, fact.entity, fact.key, value, fact.type, **fields)
    copy = attribute_to_author(copy, user.user_id)
    if replaced and replaced.fact_key == copy.fact_key:
        copy = copy.model_copy(update={"retracts": replaced.value})
    stored = add_contribution(space, copy)
    if replaced and replaced.fact_key != copy.fact_key:
        add_contribution(space, _build_ending(replaced, fact, user.user_id))
    return stored


def end_shared_copy(user: RecordRepository, space_name: str, fact: Fact, copy: Fact) -> None:
    """Invalidate the user's own `copy`, which `fact` has made stale, without publishing `fact`."""
    is_unchanged = fact.claim_key[1:] == copy.claim_key[1:] and not fact.item_id
    if not is_unchanged:
        space = _open_space_for_write(user, space_name, fact)
        add_contribution(space, _build_ending(copy, fact, user.user_id))


def update_shared_copies(
    user: RecordRepository, fact: Fact, writable_spaces: Container[str] | None = None
) -> None:
    """Replace the copies of what `fact` superseded. Outside `writable_spaces`, only end them.

    If `writable_spaces` is None, every space is writable.
    """
    for name, copy in find_shared_copies(user, fact.replaced):
        if not fact.adopted and (writable_spaces is None or name in writable_spaces):
            share_fact(user, name, fact, copy)
        else:
            end_shared_copy(user, name, fact, copy)


def find_shared_copies(user: RecordRepository, fact_ids: Collection[str]) -> list[SharedFact]:
    """Return the valid contributions that are copies of `fact_ids`, or of a repeat of one."""
    claim_keys = {fact.claim_key for fact in user.get(Fact, fact_ids)}
    copies, now = [], get_current_time()
    for space, contributions in iter_contributions_by_space(user) if claim_keys else ():
        valid = [fact for fact in contributions if fact.shared_from and fact.is_valid_at(now)]
        sources = user.get(Fact, (str(fact.shared_from) for fact in valid))
        source_ids = {source.id for source in sources if source.claim_key in claim_keys}
        copies += [(space.user_id, fact) for fact in valid if fact.shared_from in source_ids]
    return copies


def load_shared_fact(user: RecordRepository, space_name: str, fact_id: str) -> list[SharedFact]:
    """Return the fact as the space stores it, or [] if it has been deleted."""
    return [(space_name, fact) for fact in open_space(user, space_name).get(Fact, [fact_id])]


def _open_space_for_write(user: RecordRepository, name: str, fact: Fact) -> RecordRepository:
    """Return a repository that rejects writes if the space was erased after `fact` was stated."""
    space = replace(open_space(user, name), started_at=fact.at)
    with suppress(RecallError):
        resume_interrupted_deletions(space)
    return space


def _build_ending(replaced: Fact, cause: Fact, author: str) -> Fact:
    """Return the version that invalidates `replaced`, and has no content of its own."""
    changes = {
        "id": derive_id(_ENDING_ID_PREFIX, replaced.id, cause.id),
        "at": get_current_time(),
        "author": author,
        "shared_from": cause.id,
        "confirmed": cause.confirmed,
        "retracts": replaced.retracts if replaced.negative else replaced.value,
    }
    identity = replaced.model_dump(
        include={"entity", "key", "value", "type", "item_id", "negative"}
    )
    text = format_fact_text(replaced.entity, replaced.key, replaced.value)[:MAX_TEXT_LENGTH]
    return Fact.model_validate(identity | changes | {"text": text, "moved": True, "many": True})
