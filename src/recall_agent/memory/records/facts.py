"""The fact record, and the normalization of its key and entity."""

import json
import unicodedata
import zlib
from datetime import datetime
from decimal import Decimal
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import regex
from pydantic import BaseModel, Field

from recall_agent.memory.records.base import (
    GROUP_KEY_FIELD,
    PARTITION_FIELD,
    POSITION_KEY_FIELD,
    BaseRecord,
    Fraction,
    Id,
    LongText,
    OnSourceDeleted,
    Partition,
    ShortText,
    Time,
    derive_id,
)
from recall_agent.text.analyzer import extract_terms

KEY_SYNONYMS = {
    synonym: key
    for key, synonyms in {
        "city": "lives_in live_in home_city current_city city_of_residence",
        "employer": "works_at work_at works_for",
        "job": "occupation profession works_as",
        "allergy": "allergies allergic allergic_to",
        "likes": "like loves love enjoys enjoy",
        "dislikes": "dislike hates hate",
        "mother": "mum mom",
        "father": "dad",
    }.items()
    for synonym in synonyms.split()
}
# The words that refer to each key in a deletion request.
KEY_TOPICS = {
    "city": "live home town location",
    "address": "live home",
    "employer": "work workplace company",
    "workplace": "work",
    "company": "work",
    "job": "occupation profession",
    "birthday": "born birth date",
    "age": "old",
    "allergy": "allergic",
    "name": "called",
}
PROFILE_KEYS = {"name", "pronouns", "allergy"}
# A new value of these keys never invalidates another, whoever writes it.
ALWAYS_MULTI_VALUED_KEYS = {"likes", "dislikes", "allergy"}
# These keys are multi-valued unless the extraction model specifies otherwise.
MULTI_VALUED_KEYS = {
    "hobby",
    "interest",
    "friend",
    "pet",
    "skill",
    "instruction",
    "rule",
    "preference",
    "note",
}
# Roles that serve as the alias of a person or pet until its name is known.
ROLE_PATTERN = regex.compile(
    r"(?i)\b(mother|mum|mom|father|dad|parents?|sister|brother|sibling|son|daughter|kids?|child|"
    r"children|wife|husband|spouse|partner|girlfriend|boyfriend|fianc[eé]e?|ex|aunt|uncle|cousin|"
    r"niece|nephew|grand\w+|friend|neighbou?r|colleague|co-?worker|boss|manager|flatmate|"
    r"roommate|teacher|client|dog|cat|pet)s?\b"
)
# These roles are not resolved: "my friend" need not be the one friend whose name is stored.
AMBIGUOUS_ROLES = {"friend", "colleague", "coworker", "neighbour", "neighbor", "client", "cousin"}
SECRET_KEY_PATTERN = regex.compile(r"(^|_)pass(word|phrase|code)$")

_RELATED_KEY_GROUPS = ({"employer", "company", "workplace"}, {"city", "location", "residence"})
_CANONICAL_SPELLINGS = {"favorite": "favourite", "color": "colour", "fav": "favourite"}

MAX_TIMESTAMP = 1e15
PROFILE_IMPORTANCE = 0.75
USER = "user"
# Items share the payload index of a passage's position.
ITEM_TIME_FIELD = "position"
_NO_ITEM_TIME = 2 * MAX_TIMESTAMP
FACT_PARTITIONS = (Partition.FACT, Partition.PROFILE)
ALL_FACT_PARTITIONS = (*FACT_PARTITIONS, Partition.PROCEDURE, Partition.EVENT)
# The stored names of the fact types that have behaviour of their own.
EVENT, COMMITMENT, INSTRUCTION = "event", "commitment", "instruction"

CommitmentStatus = Literal["open", "done", "cancelled"]
Quantity = Annotated[Decimal, Field(allow_inf_nan=False, max_digits=40)]


def normalize_key(key: str) -> str:
    """Return `key` in snake case."""
    spaced = regex.sub(r"(?<=\p{Ll})(?=\p{Lu}\p{Ll})", " ", key)
    return "_".join(regex.findall(r"[\p{L}\p{M}\p{N}+#]+", spaced.casefold()))


def get_canonical_key(key: str) -> str:
    return KEY_SYNONYMS.get(normalize_key(key), normalize_key(key))


def split_key(key: str) -> tuple[str, ...]:
    """Return the words of `key`, with spelling variants and plurals normalized."""
    return tuple(strip_plural(_CANONICAL_SPELLINGS.get(word, word)) for word in key.split("_"))


def strip_plural(word: str) -> str:
    """Strip a plural "s" from a lowercase `word`. A capitalized word may be a name."""
    return regex.sub(r"(?<=^[a-z]{3,})(?<![sw])s$", "", word)


def is_instruction_key(key: str) -> bool:
    """Return whether `key` is a generic key for standing instructions, which are multi-valued."""
    return key == "replies" or strip_plural(key) in ("instruction", "rule")


def get_related_keys(key: str) -> set[str]:
    return next((group for group in _RELATED_KEY_GROUPS if key in group), {key})


def get_topic_terms(key: str) -> frozenset[str]:
    """Return the terms of `key`, and of its entry in `KEY_TOPICS`."""
    return frozenset(extract_terms(f"{format_key(key)} {KEY_TOPICS.get(key, '')}"))


def format_key(key: str) -> str:
    return key.replace("_", " ")


def list_key_prefixes(key: str) -> list[str]:
    """Return the series that `key` is in, as normalized whole-word prefixes, shortest first."""
    return [*accumulate(split_key(key), "{}_{}".format)]


def derive_exact_key(key: str) -> str:
    """Return the keyword that matches the items with this `key`, and none with a longer one."""
    return f"={key}"


def format_quantity(quantity: Decimal, unit: str) -> str:
    return f"{quantity:f} {unit}".rstrip()


class Source(BaseModel):
    """The message that a fact was extracted from."""

    thread: ShortText
    message_id: ShortText
    passage_id: Id
    position: int = 0
    forgotten: bool = Field(False, description="The passage was deleted, but the fact kept.")


class EventAttributes(NamedTuple):
    """The fields that many events of a series share. Their order is part of the storage format."""

    entity: str
    key: str
    unit: str
    all_day: bool
    is_dated: bool
    confirmed: bool
    is_untrusted: bool


class Fact(BaseRecord):
    """One version of a fact. `at` is the time of the statement."""

    REDACTED_FIELDS = ("value", "text", "quote", "retracts", "tags", "unit", "applies_to")
    ON_SOURCE_DELETED = OnSourceDeleted.DETACH

    kind: Literal["fact"] = "fact"
    entity: ShortText
    key: ShortText
    value: LongText
    text: LongText
    type: ShortText = "fact"
    importance: Fraction = 0.5
    confidence: Fraction = 1.0
    tags: list[ShortText] = []
    quote: LongText = ""
    source: Source | None = None
    value_type: str = Field("", description="If the value is an entity: person, place and so on.")
    many: bool = Field(False, description="The key is multi-valued.")
    retracts: LongText = Field("", description="A value of this key that it invalidates.")
    negative: bool = Field(False, description="It invalidates `retracts` and sets no value.")
    confirmed: bool = True
    expires_at: Time | None = None
    adopted: bool = Field(False, description="Its value comes from untrusted content.")
    this_thread_only: bool = Field(False, description="It is valid only in its source's thread.")
    moved: bool = Field(
        False, description="It only invalidates `retracts`; its value has a new key."
    )
    hidden: bool = Field(False, description="Its message is hidden, so it has no effect.")
    author: ShortText | None = Field(None, description="The contributing member, named in `text`.")
    renamed_by: list[Id] = Field([], description="The facts whose messages renamed its entity.")
    since: Time | None = Field(None, description="When it became true, if earlier than `at`.")
    applies_to: LongText = Field("", description="The task that makes an instruction a procedure.")
    item_id: Id | None = Field(
        None, description="The event or commitment that it is a version of: its first version's id."
    )
    occurred_at: Time | None = Field(None, description="When the event happened, if known.")
    quantity: Quantity | None = None
    unit: Annotated[LongText, Field(max_length=50)] = ""
    due_at: Time | None = Field(None, description="When the commitment is due.")
    all_day: bool = Field(False, description="`occurred_at` or `due_at` is a date, in any zone.")
    commitment_status: CommitmentStatus | None = None

    # The remaining fields are derived from all versions of the fact key; see `reconcile`.
    status: Literal["new", "settled", "repeat", "inactive"] = "new"
    valid_until: Time | None = None
    replaced: list[Id] = []
    mentions: int = 1
    uses: int = 0

    shared_from: Id | None = Field(None, description="The author's own fact that it is a copy of.")

    @property
    def valid_from(self) -> datetime:
        return self.since or self.at

    @property
    def is_event(self) -> bool:
        # In formats 1 and 2, "event" could be the name of an application's own type.
        return self.type == EVENT and self.item_id is not None

    @property
    def is_open_commitment(self) -> bool:
        return self.commitment_status == "open" and not self.negative

    @property
    def fact_key(self) -> str:
        if self.item_id:
            return self.item_id
        key = derive_fact_key(self.entity, self.key)
        return f"{key}@{self.source.thread}" if self.this_thread_only and self.source else key

    @property
    def is_untrusted(self) -> bool:
        return self.adopted or self.author is not None

    @property
    def is_about_author(self) -> bool:
        return self.entity == self.author or self.entity.startswith(f"{self.author}'s ")

    @property
    def normalized_value(self) -> str:
        """The normalized value that it asserts or retracts."""
        return normalize_name(self.retracts if self.negative else self.value)

    @property
    def claim_key(self) -> tuple[str, str, bool]:
        """A key that is equal for versions that repeat one another."""
        key = _to_nfc(f"{normalize_name(self.entity)}/{self.key}")
        if self.item_id or self.applies_to:
            key += f"/{self.item_id or ''}{normalize_name(self.format_details())}"
        return key, self.normalized_value, self.negative

    @property
    def source_ids(self) -> list[str]:
        return [self.source.passage_id] if self.source and not self.source.forgotten else []

    @property
    def ends_at(self) -> datetime | None:
        return min(filter(None, (self.valid_until, self.expires_at)), default=None)

    @property
    def is_in_profile(self) -> bool:
        is_trusted = self.confirmed and not self.is_untrusted
        is_important = self.entity == USER and self.importance >= PROFILE_IMPORTANCE
        is_standing = not (self.item_id or self.applies_to)
        return is_trusted and is_standing and (is_important or self.type == INSTRUCTION)

    @property
    def is_edge(self) -> bool:
        """Whether it links its entity to another in the knowledge graph."""
        is_inactive = self.status == "inactive"
        return bool(self.value_type) and self.confirmed and not (self.negative or is_inactive)

    def is_valid_at(self, time: datetime) -> bool:
        is_invalidated = self.ends_at is not None and self.ends_at <= time
        return self.status == "settled" and self.valid_from <= time and not is_invalidated

    def format_details(self) -> str:
        """Return the optional fields as the suffix that `text` ends in, or "" if none is set."""
        time_format = "%a %Y-%m-%d" if self.all_day else "%a %Y-%m-%d %H:%M"
        details = [
            self.quantity is not None and format_quantity(self.quantity, self.unit),
            self.occurred_at and f"on {self.occurred_at:{time_format}}",
            self.due_at and f"due {self.due_at:{time_format}}",
            self.commitment_status,
            self.since and f"since {self.since:%Y-%m-%d}",
            self.applies_to and f"applies to: {self.applies_to}",
        ]
        return f" ({', '.join(str(d) for d in details if d)})" if any(details) else ""

    def build_index_fields(self) -> dict[str, Any]:
        partition = self._get_partition()
        names = [self.entity, self.value] if self.value_type else [self.entity]
        return {
            # The status "new" gives `Partition.UNRECONCILED_FACT`.
            PARTITION_FIELD: partition if self.status == "settled" else f"{self.status} fact",
            GROUP_KEY_FIELD: self.fact_key,
            "entities": [normalize_name(name) for name in names],
            "until": self.ends_at.timestamp()
            if self.ends_at
            else derive_open_end(self.normalized_value),
            "thread": self.source.thread if self.source else None,
            "sources": [derive_author_key(self.author)] if self.author else self.source_ids,
            **(self._build_item_fields() if self.item_id else {}),
        }

    def search_text(self) -> str:
        return f"{self.text}. {self.quote}" if self.quote else self.text

    def get_embedding_text(self) -> str:
        """Embed a procedure by its task, and an event without the time words that all share."""
        if self.is_event:
            return f"{format_key(self.key)}: {self.value}"
        return self.applies_to or self.search_text()

    def _get_partition(self) -> str:
        if self.this_thread_only:
            return Partition.THREAD_FACT
        if self.is_event:
            return Partition.EVENT
        if self.applies_to and self.confirmed and not (self.is_untrusted or self.negative):
            return Partition.PROCEDURE
        return Partition.PROFILE if self.is_in_profile else Partition.FACT

    def _build_item_fields(self) -> dict[str, Any]:
        """Index the key's series, and the time by which an event or open commitment is found."""
        time, keywords = _NO_ITEM_TIME, [*list_key_prefixes(self.key), derive_exact_key(self.key)]
        if self.is_open_commitment:
            time = self.due_at.timestamp() if self.due_at else MAX_TIMESTAMP
        elif self.is_event and not self.negative:
            time = (self.occurred_at or self.at).timestamp()
            keywords.append(self._format_event_row())
        return {POSITION_KEY_FIELD: keywords, ITEM_TIME_FIELD: time}

    def _format_event_row(self) -> str:
        """Return the time, id, quantity and `EventAttributes` as one keyword, separated by tabs.

        Aggregation reads these rows from the keyword index, 20 times as fast as payloads.
        """
        quantity = "" if self.quantity is None else f"{self.quantity:f}"
        attributes = EventAttributes(
            self.entity,
            self.key,
            quantity and self.unit.strip(),
            self.all_day,
            self.occurred_at is not None,
            self.confirmed,
            self.is_untrusted,
        )
        time = (self.occurred_at or self.at).isoformat()
        return "\t".join([time, self.id, quantity, json.dumps(attributes, ensure_ascii=False)])


def derive_author_key(user_id: str) -> str:
    """Return the value of a contribution's `sources` field, by which erasure finds it."""
    return derive_id("author", user_id)


def normalize_name(name: str) -> str:
    """Return the form in which names and values are compared."""
    return _to_nfc(fold_name(_to_nfc(name)))


def fold_name(name: str) -> str:
    """Fold the case and whitespace of `name`. Fact ids hash the result, so it must not change."""
    return " ".join(name.casefold().split()).strip(".")


def _to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def derive_open_end(normalized_value: str) -> float:
    """Return the `until` of a fact with no end: `MAX_TIMESTAMP` plus a hash of its value.

    The index on `until` then finds one value among the thousands that a key can have. Earlier
    formats stored exactly `MAX_TIMESTAMP`.
    """
    return MAX_TIMESTAMP + 1 + zlib.crc32(normalized_value.encode(errors="replace"))


def derive_fact_key(entity: str, key: str) -> str:
    """Return the key that groups the versions which can invalidate one another.

    Synonyms share a fact key, as do `likes` and `dislikes`.
    """
    canonical = _to_nfc(KEY_SYNONYMS.get(key, key))
    return f"{normalize_name(entity)}/{'likes' if canonical == 'dislikes' else canonical}"
