"""Selects the events, commitments and shared facts that the extraction model is shown."""

from collections.abc import Sequence
from datetime import datetime

from recall_agent.memory.records import Fact, get_current_time
from recall_agent.memory.records.facts import COMMITMENT, EVENT
from recall_agent.memory.repository import RecordRepository
from recall_agent.memory.spaces import open_space, remove_attribution

KNOWN_FACTS_PER_SEARCH = 10
MAX_LATEST_EVENTS, MAX_LATEST_COMMITMENTS = 25, 40
# The last events are shown even if they are not today's, for "sorry, it was 5.20".
MIN_LATEST_EVENTS = 3
MAX_MATCHING_EVENTS = 6
MAX_CLOSED_COMMITMENTS = 8
MAX_SERIES_KEYS = 40


def load_known_items(
    repository: RecordRepository, text: str, time: datetime
) -> tuple[list[Fact], list[str]]:
    """Return the events and commitments that `text`, said at `time`, can refer to, and the series.

    An older open commitment that matches `text` is found with the other facts.
    """
    latest_events = repository.find_latest_items(EVENT, MAX_LATEST_EVENTS)
    commitments = repository.find_latest_items(COMMITMENT, MAX_LATEST_COMMITMENTS)
    items = [f for f in commitments if f.is_open_commitment and (f.expires_at or time) >= time]
    # A closed task can recur, and a past appointment can be cancelled or moved.
    items += [fact for fact in commitments if fact not in items][:MAX_CLOSED_COMMITMENTS]
    if not latest_events:
        return items, []
    midnight = time.replace(hour=0, minute=0, second=0, microsecond=0)
    items += [
        event
        for index, event in enumerate(latest_events)
        if event.at >= midnight or index < MIN_LATEST_EVENTS
    ]
    items += repository.search_events(text, MAX_MATCHING_EVENTS)
    return items, repository.list_series_keys(MAX_SERIES_KEYS)


def load_space_facts(
    user: RecordRepository, space_names: Sequence[str], text: str, known: Sequence[Fact]
) -> tuple[list[Fact], dict[str, str]]:
    """Return the spaces' facts that match `text`, and the name of each one's space by its id.

    A copy of the user's own fact is represented by that fact, which it follows. Those that are in
    `known` are omitted.
    """
    facts, space_by_fact_id = list[Fact](), dict[str, str]()
    known_claims = {fact.claim_key for fact in known}
    for name in space_names:
        space = open_space(user, name)
        matches, _ = space.load_extraction_context(text, [name], set(), KNOWN_FACTS_PER_SEARCH)
        source_ids = (f.shared_from for f in matches if f.shared_from and f.author == user.user_id)
        sources = {f.id: f for f in user.get(Fact, source_ids) if f.is_valid_at(get_current_time())}
        for match in matches:
            fact = remove_attribution(match) if match.author == user.user_id else match
            fact = sources.get(match.shared_from or "", fact)
            if match.author == user.user_id and fact.claim_key in known_claims:
                continue
            facts.append(fact)
            if fact.id == match.id:
                space_by_fact_id[fact.id] = name
            else:
                known_claims.add(fact.claim_key)
    return facts, space_by_fact_id
