"""Which spaces a caller may read and write, and what a member may change in one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recall_agent.client.user_memory import UserMemory
from recall_agent.errors import AccessError, InputError
from recall_agent.memory.deletion.execution import DeletionResult
from recall_agent.memory.records import BaseRecord, Fact
from recall_agent.memory.spaces import contribute, load_member_view, withdraw_facts

READ_CLAIM, WRITE_CLAIM = "spaces", "write_spaces"


def build_permissions(spaces: object, write_spaces: object) -> list[str]:
    """Turn two claims into LangGraph permissions, such as `spaces:acme`. A string is one name."""
    return [
        f"{claim}:{name}"
        for claim, names in ((READ_CLAIM, spaces), (WRITE_CLAIM, write_spaces))
        for name in (names if isinstance(names, list) else [names])
        if isinstance(name, str)
    ]


@dataclass(frozen=True)
class SpaceAccess:
    """A caller's permissions. Without authentication, the caller may access every space."""

    is_auth_enabled: bool
    permissions: Collection[str] = ()

    @property
    def claimed_spaces(self) -> list[str]:
        pairs = (permission.partition(":") for permission in self.permissions)
        return sorted({name for claim, _, name in pairs if claim == READ_CLAIM})

    def can_write(self, space: str) -> bool:
        return self._has_claim(READ_CLAIM, space) and self._has_claim(WRITE_CLAIM, space)

    def require(self, space: str, *, write: bool = False) -> None:
        """Raise `AccessError`, naming the claim that is missing."""
        for claim in (READ_CLAIM, WRITE_CLAIM) if write else (READ_CLAIM,):
            if not self._has_claim(claim, space):
                raise AccessError(
                    f"The token's `{claim}` claim does not list {space[:80]!r}. "
                    f"RECALL_JWT_{claim.upper()}_CLAIM can name another claim."
                )

    def _has_claim(self, claim: str, space: str) -> bool:
        return not self.is_auth_enabled or f"{claim}:{space}" in self.permissions


@dataclass(frozen=True)
class SpaceMember:
    """The write methods of a space's `UserMemory`, restricted to one member's own facts."""

    space: UserMemory
    id: str

    async def set_fact(
        self,
        entity: str,
        key: str,
        value: str,
        *,
        type: str | None = None,
        many: bool = False,
        **unsupported: Any,
    ) -> Fact:
        if unsupported:
            raise InputError(f"A member's fact takes no `{min(unsupported)}`.")
        return await self.space.contribute(self.id, entity, key, value, type=type, many=many)

    async def correct(self, fact_id: str, value: str) -> Fact:
        old = await self._load_own_fact(fact_id)
        options = old.model_dump(include={"type", "many", "shared_from"})
        options["retracts"] = old.value
        return await self.space._run(contribute, self.id, old.entity, old.key, value, **options)

    async def forget(
        self, id: str | None = None, *, dry_run: bool = False, **selectors: Any
    ) -> DeletionResult:
        """Delete the member's own facts among the records that the selector matches.

        In `about` and `entity`, "I" and "my" mean the member.
        """
        if id is not None:
            await self._load_own_fact(id)
        matches: Sequence[BaseRecord] = []
        if selectors.get("about") or selectors.get("entity"):
            view = replace(self.space, repository=await self.space._run(load_member_view, self.id))
            selected = (await view.forget(id, dry_run=True, **selectors)).records
            matches = await self.space.load_records(record.id for record in selected)
        matches = matches or (await self.space.forget(id, dry_run=True, **selectors)).records
        own = [fact for fact in matches if isinstance(fact, Fact) and fact.author == self.id]
        if not dry_run:
            await self.space._run(withdraw_facts, own)
        return DeletionResult(records=[*own], dry_run=dry_run)

    async def _load_own_fact(self, id: str) -> Fact:
        record = await self.space.get(id)
        if not isinstance(record, Fact) or record.author != self.id:
            raise AccessError("In a space, a member can change only the facts that they added.")
        return record
