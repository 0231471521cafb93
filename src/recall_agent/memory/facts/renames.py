"""Renames a misnamed entity, and undoes that when the renaming message is edited.

A renaming fact has the old name in `retracts` and the new one in `value`. Each renamed fact lists
its id in `renamed_by`, and keeps no copy of the old name.
"""

from collections.abc import Iterable

from recall_agent.memory.facts.normalization import rename_fact
from recall_agent.memory.facts.versions import replace_facts
from recall_agent.memory.records import USER, Fact, normalize_name
from recall_agent.memory.repository import RecordRepository


def rename_entity(repository: RecordRepository, renaming: Fact) -> None:
    """Move the facts about `renaming.retracts` to `renaming.value`. The user is never renamed."""
    changes = []
    for fact in _find_entity_facts(repository, renaming.retracts):
        linked = fact.model_copy(update={"renamed_by": sorted({*fact.renamed_by, renaming.id})})
        changes.append((fact, rename_fact(linked, entity=renaming.value)))
    replace_facts(repository, changes, "its entity was misnamed")


def undo_renames(repository: RecordRepository, facts: Iterable[Fact]) -> None:
    """Restore the old entity name of the facts that any of `facts` renamed."""
    for fact in (fact for fact in facts if fact.retracts):
        _move_linked_facts(repository, fact.id, fact.value, fact.retracts)


def redo_renames(repository: RecordRepository, facts: Iterable[Fact]) -> None:
    """Reverse `undo_renames`."""
    for fact in (fact for fact in facts if fact.retracts):
        _move_linked_facts(repository, fact.id, fact.retracts, fact.value)


def _move_linked_facts(
    repository: RecordRepository, renaming_id: str, current_name: str, new_name: str
) -> None:
    facts = (f for f in _find_entity_facts(repository, current_name) if renaming_id in f.renamed_by)
    changes = [(fact, rename_fact(fact, entity=new_name)) for fact in facts]
    replace_facts(repository, changes, "the message that renamed its entity changed")


def _find_entity_facts(repository: RecordRepository, name: str) -> list[Fact]:
    entity = normalize_name(name)
    facts = [] if entity == USER else repository.find_facts_by_entity([entity])
    return [fact for fact in facts if normalize_name(fact.entity) == entity]
