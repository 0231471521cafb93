"""Contributions: facts that members add to a space, and that are erased with their author."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, override

from recall_agent.errors import CorruptionError, ErasedError, InputError
from recall_agent.memory.facts.entity_resolution import resolve_entity
from recall_agent.memory.facts.normalization import (
    USER_POSSESSIVE_PREFIX,
    build_fact,
    format_fact_text,
)
from recall_agent.memory.facts.operations import add_fact, build_untrusted_fact
from recall_agent.memory.facts.reconciliation import get_fact_order
from recall_agent.memory.facts.versions import delete_records, reconcile_keys
from recall_agent.memory.masking.readers import mask_space_readers
from recall_agent.memory.records import (
    MAX_TEXT_LENGTH,
    USER,
    AuditEntry,
    BaseRecord,
    Fact,
    LongText,
    Record,
    ShortText,
    derive_id,
    derive_tombstone_id,
    normalize_name,
    validate_model,
)
from recall_agent.memory.records.facts import get_canonical_key
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.repository.links import (
    backfill_author_links,
    find_space_keys,
    link_authors,
    link_reader,
    load_owner_name,
)
from recall_agent.text.analyzer import extract_terms

logger = logging.getLogger(__name__)


def contribute(
    repository: RecordRepository,
    author_id: ShortText,
    entity: ShortText,
    key: ShortText,
    value: LongText,
    type: ShortText | None = None,
    quote: LongText = "",
    many: bool = False,
    retracts: LongText = "",
    expires_at: datetime | None = None,
    shared_from: str | None = None,
) -> Fact:
    """Store a fact in the space `repository`, attributed to the member `author_id`.

    `shared_from` is the id of the member's own fact, if this is a copy of one.
    """
    if repository.space is None:
        raise InputError("Only a space takes contributions. For a user, call set_fact.")
    options = {"quote": quote, "many": many, "retracts": retracts, "expires_at": expires_at}
    fact = build_untrusted_fact(repository, entity, key, value, type or "fact", **options)
    fact = attribute_to_author(fact, author_id).model_copy(update={"shared_from": shared_from})
    return add_contribution(repository, fact)


def add_contribution(space: RecordRepository, fact: Fact) -> Fact:
    """Store `fact`, which has an `author`, unless its author or its source has been deleted."""
    author_id = str(fact.author)
    with _roll_back_if_erased(space, author_id, [fact]), _link_authors(space, [fact]):
        stored = add_fact(space, fact, "contributed by a member")
    # A deletion of the source may have searched this space before the write.
    author = replace(space, user_id=author_id, space=None)
    if fact.shared_from and author.get(AuditEntry, [derive_tombstone_id(fact.shared_from)]):
        withdraw_facts(space, [fact])
        raise InputError("The fact was deleted, so it was not shared.")
    return stored


def open_space(user: RecordRepository, name: str) -> RecordRepository:
    """Return the repository of the space `name`, for the operation that `user` serves."""
    return replace(user, user_id=name, space=name, tombstoned_ids=[])


def add_imported_records(user: RecordRepository, records: Sequence[BaseRecord]) -> list[BaseRecord]:
    """Store `records`, restoring the user's contributions to their spaces. Return those written.

    A contribution is restored only to a space whose audit log lists its id, so an imported file
    cannot choose a space to write to. Any other contribution is stored in `user`.
    """
    contributions = [r for r in records if isinstance(r, Fact) and r.author == user.user_id]
    written: list[BaseRecord] = []
    restored_ids: set[str] = set()
    # A space that was itself imported can list a contribution, and have no link to its author.
    for name in user.list_space_names() if contributions and user.space is None else ():
        space = replace(user, user_id=name, space=name)
        try:
            logged_ids = {id for entry in space.scan(AuditEntry) for id in entry.ids}
        except CorruptionError as error:
            logger.warning("%s", error)
            continue
        facts = [fact for fact in contributions if fact.id in logged_ids]
        with _roll_back_if_erased(space, user.user_id, facts), _link_authors(space, facts):
            written += space.add(facts, "imported by its author")
            reconcile_keys(space, {fact.fact_key for fact in facts})
        restored_ids |= {fact.id for fact in facts}
    remaining = [record for record in records if record.id not in restored_ids]
    with _link_authors(user, remaining):
        return written + user.add(remaining, "imported")


def withdraw_facts(space: RecordRepository, facts: Sequence[Fact]) -> None:
    """Delete `facts` with no cascade, so that other members' identical facts remain.

    An operator's correction of one is deleted if it is about the author, or sets no value of its
    own. Any other correction only loses the withdrawn value.
    """
    if not facts:
        return
    personal_keys = {fact.fact_key for fact in facts if fact.is_about_author}
    corrections = find_corrections(space, facts)
    deleted = [c for c in corrections if c.negative or c.fact_key in personal_keys]
    values = {(fact.fact_key, fact.normalized_value) for fact in facts}
    amended = [
        c.model_copy(update={"retracts": ""})
        for c in corrections
        if c not in deleted and (c.fact_key, normalize_name(c.retracts)) in values
    ]
    mask_space_readers(space, [*facts, *deleted])
    space.add(amended, "what it corrected was withdrawn", overwrite=True)
    _remove_member_references(space, facts)
    space.delete_with_tombstones([*facts, *deleted], "withdrawn by its author")
    reconcile_keys(space, {fact.fact_key for fact in facts})


def _remove_member_references(space: RecordRepository, facts: Sequence[Fact]) -> None:
    """Remove the values of `facts`, which are about to be deleted, from members' later versions.

    A version that only invalidates such a value is deleted. A value that another fact has stays.
    """
    deleted_ids = {fact.id for fact in facts}
    versions = space.find_facts_by_key({fact.fact_key for fact in facts})
    remaining = [fact for fact in versions if fact.id not in deleted_ids]
    values = {(f.fact_key, f.normalized_value) for f in facts if not (f.negative or f.moved)}
    values -= {(f.fact_key, f.normalized_value) for f in remaining if not (f.negative or f.moved)}
    referring = [
        f for f in remaining if f.author and (f.fact_key, normalize_name(f.retracts)) in values
    ]
    endings = [fact for fact in referring if fact.negative or fact.moved]
    amended = [f.model_copy(update={"retracts": ""}) for f in referring if f not in endings]
    space.add(amended, "what it corrected was withdrawn", overwrite=True)
    space.delete_with_tombstones(endings, "what it ended was withdrawn")


def find_corrections(space: RecordRepository, facts: Sequence[Fact]) -> list[Fact]:
    """Return the operator's corrections and retractions of `facts`, and theirs in turn."""
    versions = sorted(space.find_facts_by_key({f.fact_key for f in facts}), key=get_fact_order)
    corrected_ids, corrections = {fact.id for fact in facts}, []
    ids_by_value = defaultdict[tuple[str, str], set[str]](set)
    for fact in versions:
        if fact.retracts and not fact.author:
            earlier_ids = ids_by_value[fact.fact_key, normalize_name(fact.retracts)]
            # A correction of a version that was already invalid replaces none of `earlier_ids`.
            target_ids = earlier_ids.intersection(fact.replaced) or earlier_ids
            if target_ids and target_ids <= corrected_ids:
                corrected_ids.add(fact.id)
                corrections.append(fact)
        ids_by_value[fact.fact_key, fact.normalized_value].add(fact.id)
    return corrections


def withdraw_shared_facts(
    user: RecordRepository,
    facts: Sequence[Fact],
    kept_claims: Collection[object] = (),
) -> bool:
    """Withdraw the contributions of `user` that are copies of its deleted or hidden `facts`.

    A contribution is a copy of the fact that `shared_from` names. If it names none that is still
    visible, it is a copy of any fact with the same entity, key and value, unless that fact's
    `claim_key` is in `kept_claims`. Returns False if a corrupt space could not be searched.
    """
    removed_ids, errors = {fact.id for fact in facts}, list[CorruptionError]()
    facts_by_value = defaultdict(list)
    for fact in (fact for fact in facts if fact.claim_key not in kept_claims):
        facts_by_value[get_canonical_key(fact.key), fact.normalized_value].append(fact)

    def is_copy(contribution: Fact) -> bool:
        if contribution.shared_from in removed_ids:
            return True
        equal = facts_by_value[get_canonical_key(contribution.key), contribution.normalized_value]
        if not any(_has_same_entity(user, contribution, fact) for fact in equal):
            return False
        return all(f.hidden for f in user.get(Fact, filter(None, [contribution.shared_from])))

    for space, contributions in iter_contributions_by_space(user, errors.append) if facts else ():
        withdraw_facts(space, [*filter(is_copy, contributions)])
    for error in errors:
        logger.warning("%s", error)
    return not errors


def iter_contributions(user: RecordRepository) -> Iterator[Fact]:
    for _, facts in iter_contributions_by_space(user):
        yield from facts


def withdraw_contributions(user: RecordRepository) -> int:
    """Delete the contributions of `user`, with their corrections, and return the count."""
    deleted_count, errors = 0, list[CorruptionError]()
    for space, facts in iter_contributions_by_space(user, errors.append):
        versions = [*facts, *find_corrections(space, facts)]
        mask_space_readers(space, versions)
        _remove_member_references(space, versions)
        delete_records(space, versions, "its author was erased")
        deleted_count += len(versions)
    if errors:
        remedy = (
            "The user is erased, but a corrupt space may hold their contributions. "
            "Erase again once it opens."
        )
        raise CorruptionError(f"{remedy} {errors[0]}")
    return deleted_count


def iter_contributions_by_space(
    user: RecordRepository, on_corruption: Callable[[CorruptionError], None] = logger.warning
) -> Iterator[tuple[RecordRepository, list[Fact]]]:
    """Yield each readable space that `user` may have written to, with their contributions."""
    for key, is_complete in find_space_keys(user).items() if user.space is None else ():
        try:
            if (name := load_owner_name(user, key)) is None:
                continue
            space = replace(user, user_id=name, space=name)
            facts = space.find_facts_by_author(user.user_id)
        except CorruptionError as error:
            on_corruption(error)
        else:
            if not is_complete:
                backfill_author_links(space)
            yield space, facts


def record_space_reader(space: RecordRepository, user_id: str) -> None:
    """Record that `user_id` was shown a record of `space`. A repeated call costs one read."""
    link_reader(space, user_id)


@dataclass(frozen=True)
class _FactView(RecordRepository):
    """A repository for dry runs, whose lookups by field and by term find only `facts`."""

    facts: Sequence[Fact] = ()

    @override
    def find_by_terms(self, terms: Iterable[str], kinds: Sequence[str] = ()) -> list[Record]:
        searched = set(terms) if not kinds or Fact.get_kind() in kinds else set()
        return [fact for fact in self.facts if searched.intersection(extract_terms(fact.text))]

    @override
    def _find_by_field[R: BaseRecord](
        self, kind: type[R], field: str, values: Iterable[str], *conditions: Any
    ) -> list[R]:
        searched = set(values)

        def has_value(fact: Fact) -> bool:
            stored = fact.to_payload().get(field)
            return not searched.isdisjoint(stored if isinstance(stored, list) else [stored])

        return [fact for fact in filter(has_value, self.facts) if isinstance(fact, kind)]


def load_member_view(space: RecordRepository, author_id: str) -> RecordRepository:
    """Return a view of `space` in which only one member's facts exist, in the first person."""
    contributions = space.find_facts_by_author(author_id)
    return _FactView(
        **{field.name: getattr(space, field.name) for field in fields(space)},
        facts=[*map(remove_attribution, contributions)],
    )


def _has_same_entity(user: RecordRepository, contribution: Fact, fact: Fact) -> bool:
    """Return whether `contribution` is about the entity of the user's own `fact`."""
    entity = remove_attribution(contribution).entity
    names = {contribution.entity, entity, resolve_entity(user, entity)}
    if normalize_name(fact.entity) in map(normalize_name, names):
        return True
    # A renamed fact keeps the id that was derived from its original entity.
    return fact.id == build_fact(user, entity, fact.key, fact.value, source=fact.source).id


def remove_attribution(fact: Fact) -> Fact:
    """Return the contribution `fact` as its author would state it in their own memory."""
    entity = USER if fact.entity == fact.author else fact.entity.removeprefix(f"{fact.author}'s ")
    text = format_fact_text(entity, fact.key, fact.value)
    return fact.model_copy(update={"author": None, "entity": entity, "text": text})


def attribute_to_author(fact: Fact, author: str) -> Fact:
    """Return `fact` with `author` set, and with "I" or "my sister" qualified by the author."""
    entity = fact.entity
    if entity == USER:
        entity = author
    elif fact.text.startswith(USER_POSSESSIVE_PREFIX):
        entity = f"{author}'s {entity}"
    statement = format_fact_text(entity, fact.key, fact.value) + fact.format_details()
    text = f"{statement} (said by {author})"[:MAX_TEXT_LENGTH]
    changes = {"id": derive_id(fact.id, author), "author": author, "entity": entity, "text": text}
    return validate_model(Fact, **dict(fact) | changes)


@contextmanager
def _link_authors(repository: RecordRepository, records: Sequence[BaseRecord]) -> Iterator[None]:
    """If `repository` is a space, link the authors of the `records` that the block writes."""
    facts = (record for record in records if isinstance(record, Fact))
    author_ids = {fact.author for fact in facts if fact.author and repository.space is not None}
    if author_ids:
        repository.require_not_erased()
    link_authors(repository, author_ids)
    yield
    # Another write's rollback can drop an empty space, and its links with it.
    link_authors(repository, author_ids)


@contextmanager
def _roll_back_if_erased(
    space: RecordRepository, author: str, facts: Sequence[Fact]
) -> Iterator[None]:
    _require_not_erased(space, author)
    yield
    try:
        # An erasure may have scanned this space between the check and the write.
        _require_not_erased(space, author)
    except ErasedError:
        delete_records(space, facts, "its author was erased")
        raise


def _require_not_erased(repository: RecordRepository, author: str) -> None:
    erased_at = replace(repository, user_id=author, space=None).get_erasure_time()
    if (erased_at or 0) >= repository.started_at.timestamp():
        raise ErasedError("The author was erased during this operation, so the write was rejected.")
