"""The methods of `UserMemory` for events and commitments."""

from zoneinfo import ZoneInfo

from recall_agent.client.user_memory.base import AsyncUserMemory
from recall_agent.memory.facts.commitments import add_commitment, close_commitment, list_commitments
from recall_agent.memory.facts.events import EventAggregates, GroupBy, add_event, aggregate_events
from recall_agent.memory.facts.periods import DateOrTime, Period
from recall_agent.memory.records import USER, Fact, LongText, ShortText, validate_arguments
from recall_agent.memory.records.facts import CommitmentStatus, Quantity
from recall_agent.telemetry import trace_public_methods


@trace_public_methods
class EventMethods(AsyncUserMemory):
    @validate_arguments
    async def add_event(
        self,
        key: ShortText,
        value: LongText,
        *,
        quantity: Quantity | None = None,
        unit: str = "",
        occurred_at: DateOrTime | None = None,
        entity: ShortText = USER,
        untrusted: bool = False,
    ) -> Fact:
        """Store one occurrence. Every call adds an event, even an equal one.

        Args:
            key: The series, from general to specific, such as "expense_food_coffee".
            value: What happened.
            quantity: An amount, which is kept as an exact decimal.
            unit: The unit of `quantity`, such as "EUR".
            occurred_at: Its date or time. Without one, it is grouped by the present time.
            entity: Whose event it is.
            untrusted: Whether it comes from a source other than the user or your own code.

        Returns:
            The event.
        """
        return await self._run(
            add_event,
            key,
            value,
            entity=entity,
            quantity=quantity,
            unit=unit,
            occurred_at=occurred_at,
            adopted=untrusted,
        )

    @validate_arguments
    async def aggregate_events(
        self,
        key: str | None = None,
        *,
        since: DateOrTime | None = None,
        until: DateOrTime | None = None,
        group_by: GroupBy | None = None,
        entity: ShortText | None = None,
        time_zone: ZoneInfo | None = None,
    ) -> EventAggregates:
        """Count and sum every matching event. Different units and entities are never added.

        Args:
            key: The first words of the events' keys. Without it, each series is listed.
            since: The first date or time to include.
            until: The last date or time to include.
            group_by: "day", "week" (from Monday), "month" or "key". None makes one group.
            entity: Only this entity's events.
            time_zone: The zone in which days begin. The default is that of `since` or `until`,
                unless it is UTC, and otherwise the zone that each event was recorded in.

        Returns:
            A list of one `EventAggregate` for each group, entity and unit. Its `pending_count` is
            the number of messages whose events, if any, have not been extracted yet.
        """
        period = Period.build(since, until, time_zone)
        return await self._run(aggregate_events, key, period, group_by, entity)

    @validate_arguments
    async def add_commitment(
        self,
        value: LongText,
        *,
        due_at: DateOrTime | None = None,
        key: ShortText = "task",
        is_appointment: bool = False,
        untrusted: bool = False,
    ) -> Fact:
        """Store an open commitment. From shortly before it is due, it is in every prompt.

        Args:
            value: What is to be done.
            due_at: Its due date or time.
            key: A category.
            is_appointment: Whether it expires at the end of its day, instead of becoming overdue.
            untrusted: Whether it comes from a source other than the user or your own code.

        Returns:
            The commitment.
        """
        return await self._run(
            add_commitment,
            value,
            due_at=due_at,
            key=key,
            is_appointment=is_appointment,
            adopted=untrusted,
        )

    @validate_arguments
    async def list_commitments(
        self, status: CommitmentStatus | None = "open", *, due_before: DateOrTime | None = None
    ) -> list[Fact]:
        """List commitments.

        Args:
            status: "open", "done" or "cancelled". None lists all.
            due_before: Only those due on or before this date or time.

        Returns:
            The commitments, earliest due first, and undated ones last.
        """
        return await self._run(list_commitments, status, due_before)

    @validate_arguments
    async def close_commitment(self, fact_id: str, status: CommitmentStatus = "done") -> Fact:
        """Close a commitment. Its open version stays in the history.

        Args:
            fact_id: Any version of the commitment.
            status: "done" or "cancelled". "open" reopens it.

        Returns:
            The new version, whose `commitment_status` is `status`.

        Raises:
            NotFoundError: No fact has `fact_id`.
        """
        return await self._write_fact(close_commitment, fact_id, status)
