"""Compares the times of events and commitments, which can be dates, in a user's time zone."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from recall_agent.errors import InputError
from recall_agent.memory.facts.normalization import to_datetime
from recall_agent.memory.records import MAX_TIMESTAMP, ensure_timezone

# A date starts up to 26 hours earlier or later in another time zone, and lasts 24.
_INDEX_MARGIN_SECONDS = 50 * 3_600


def _parse_bare_date(value: Any) -> Any:
    """Parse "2027-01-30" as a date, which pydantic would read as midnight."""
    return date.fromisoformat(value) if isinstance(value, str) and len(value) == 10 else value


DateOrTime = Annotated[datetime | date, BeforeValidator(_parse_bare_date)]


@dataclass(frozen=True)
class Period:
    """An inclusive range. A bound that is a date covers that whole day, and None is open."""

    since: date | None = None
    until: date | None = None
    time_zone: tzinfo | None = None
    """None reads each time in the zone that it was recorded in."""

    @classmethod
    def build(cls, since: date | None, until: date | None, time_zone: tzinfo | None = None) -> Self:
        """Validate the bounds. The default zone is theirs, except UTC, which is rarely a user's."""
        zones = (b.tzinfo for b in (since, until) if isinstance(b, datetime) and b.tzinfo)
        time_zone = time_zone or next((z for z in zones if z.utcoffset(None) != timedelta()), None)
        since, until = (
            to_datetime(bound, time_zone) if isinstance(bound, datetime) else bound
            for bound in (since, until)
        )
        days = [ensure_timezone(to_datetime(b, time_zone)).date() for b in (since, until) if b]
        if days != sorted(days):
            raise InputError(f"since ({days[0]}) must not be after until ({days[1]}).")
        return cls(since, until, time_zone)

    @property
    def timestamp_bounds(self) -> tuple[float, float]:
        """Bounds for an index, which are wide enough for any zone. `contains` is exact."""
        start = to_datetime(self.since, UTC).timestamp() if self.since else -MAX_TIMESTAMP
        end = to_datetime(self.until, UTC).timestamp() if self.until else MAX_TIMESTAMP
        return start - _INDEX_MARGIN_SECONDS, end + _INDEX_MARGIN_SECONDS

    def contains(self, time: date, all_day: bool) -> bool:
        """Return whether the range contains `time`, a result of `localize_time`."""
        return (self.since is None or _compare(time, all_day, self.since) >= 0) and (
            self.until is None or _compare(time, all_day, self.until) <= 0
        )


def localize_time(time: datetime, all_day: bool, time_zone: tzinfo | None) -> datetime:
    """Return `time` in `time_zone`. If `all_day`, it is a calendar date, which no zone shifts."""
    if time_zone is None:
        return time
    return time.replace(tzinfo=time_zone) if all_day else time.astimezone(time_zone)


def _compare(time: date, all_day: bool, bound: date) -> int:
    if isinstance(bound, datetime) and not all_day:
        return (time > bound) - (time < bound)
    return time.toordinal() - bound.toordinal()
