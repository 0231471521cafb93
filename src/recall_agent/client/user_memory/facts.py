"""The methods of `UserMemory` for facts."""

from datetime import datetime
from typing import Unpack

from pydantic import BaseModel

from recall_agent.client.user_memory.base import AsyncUserMemory
from recall_agent.memory.facts.graph import Graph, load_neighbourhood
from recall_agent.memory.facts.operations import (
    FactOptions,
    add_untrusted_fact,
    build_typed_profile,
    correct_fact,
    list_fact_history,
    list_facts,
    list_profile_facts,
    retract_fact,
    set_fact,
)
from recall_agent.memory.facts.periods import DateOrTime
from recall_agent.memory.records import USER, Fact, LongText, ShortText, validate_arguments
from recall_agent.memory.records.facts import Quantity
from recall_agent.memory.spaces import contribute
from recall_agent.telemetry import trace_public_methods


@trace_public_methods
class FactMethods(AsyncUserMemory):
    @validate_arguments
    async def set_fact(
        self, entity: ShortText, key: ShortText, value: LongText, **traits: Unpack[FactOptions]
    ) -> Fact:
        """Store a fact with no grounding check. It invalidates the key's earlier value.

        Args:
            entity: "user", a name, or an alias such as "my sister".
            key: It is normalized to snake case.
            value: The value.
            **traits: Fields of `Fact`, such as `at`, `type`, `many`, `since` and `applies_to`.

        Returns:
            The new fact or, for a repeated value, the earlier one with one more mention.
        """
        return await self._write_fact(set_fact, entity, key, value, **traits)

    @validate_arguments
    async def contribute(
        self,
        author_id: ShortText,
        entity: ShortText,
        key: ShortText,
        value: LongText,
        *,
        type: ShortText | None = None,
        quote: LongText = "",
        many: bool = False,
    ) -> Fact:
        """Add a member's fact to this space. It is untrusted, and is erased with its author.

        Args:
            author_id: The member's user id.
            entity: What the fact is about. "user" means the author.
            key: The key.
            value: The value.
            type: The type of fact. It cannot be "instruction".
            quote: The member's words.
            many: Whether the key's other values stay valid.

        Returns:
            The stored fact.

        Raises:
            InputError: This memory is not a space.
        """
        return await self._run(contribute, author_id, entity, key, value, type, quote, many)

    @validate_arguments
    async def correct(
        self,
        fact_id: str,
        value: LongText | None = None,
        *,
        quantity: Quantity | None = None,
        unit: str | None = None,
        occurred_at: DateOrTime | None = None,
        due_at: DateOrTime | None = None,
    ) -> Fact:
        """Replace a fact from now on. What is omitted stays, and the old version is in the history.

        Args:
            fact_id: The fact to replace.
            value: The new value. The same value confirms an unconfirmed fact.
            quantity: An event's new quantity.
            unit: An event's new unit.
            occurred_at: An event's new date or time.
            due_at: A commitment's new due date or time.

        Returns:
            The new version.

        Raises:
            NotFoundError: No fact has `fact_id`.
        """
        return await self._write_fact(
            correct_fact,
            fact_id,
            value,
            quantity=quantity,
            unit=unit,
            occurred_at=occurred_at,
            due_at=due_at,
        )

    @validate_arguments
    async def retract(
        self, entity: ShortText, key: ShortText, value: LongText, at: datetime | None = None
    ) -> Fact:
        """Invalidate a value with no replacement. It stays in the history.

        Args:
            entity: The fact's entity.
            key: The fact's key.
            value: The value that no longer holds.
            at: When it ended. The default is now.

        Returns:
            The version that records the retraction.
        """
        return await self._write_fact(retract_fact, entity, key, value, at)

    @validate_arguments
    async def facts(
        self,
        as_of: datetime | None = None,
        *,
        entity: ShortText | None = None,
        key: ShortText | None = None,
        type: ShortText | None = None,
        tag: ShortText | None = None,
        confirmed: bool = True,
    ) -> list[Fact]:
        """List the valid facts.

        Args:
            as_of: The time at which they were valid. The default is now.
            entity: Only facts about this entity.
            key: Only this key, of `entity` or else of the user.
            type: Only this type.
            tag: Only facts with this tag.
            confirmed: False lists the unconfirmed facts instead.

        Returns:
            The facts, oldest first.
        """
        return await self._run(
            list_facts, as_of, entity=entity, key=key, type=type, tag=tag, confirmed=confirmed
        )

    async def profile(self) -> list[Fact]:
        """List the user's most important facts and standing instructions.

        Returns:
            The facts, most important first.
        """
        return await self._run(list_profile_facts)

    async def profile_as[Profile: BaseModel](self, model: type[Profile]) -> Profile:
        """Fill a pydantic model from the user's facts. An invalid value is logged and omitted.

        Args:
            model: A flat model whose field names are fact keys.

        Returns:
            An instance of `model`.

        Raises:
            InputError: A required field has no fact.
        """
        return await self._run(build_typed_profile, model)

    @validate_arguments
    async def history(self, entity: ShortText, key: ShortText) -> list[Fact]:
        """List every value that a key has had.

        Args:
            entity: The entity.
            key: The key.

        Returns:
            The versions, oldest first.
        """
        return await self._run(list_fact_history, entity, key)

    @validate_arguments
    async def neighbourhood(self, entity: ShortText = USER, depth: int = 2) -> Graph:
        """Load the knowledge graph around an entity.

        Args:
            entity: Where to start.
            depth: How many relations to follow in either direction, from 0 to 6.

        Returns:
            The entities with their facts, and the relations between them.
        """
        return await self._run(load_neighbourhood, entity, depth)

    # Internal to this package.

    async def add_untrusted_fact(self, entity: str, key: str, value: str, many: bool) -> Fact:
        return await self._run(add_untrusted_fact, entity, key, value, many)
