"""The stored form of an ordinary item of LangGraph's store, which the store and exports share."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from recall_agent.memory.records import STORE_ITEM
from recall_agent.memory.records.base import POSITION_KEY_FIELD, derive_id

# Stored names: the first label of a user's namespace, and the status of an item with no text.
USERS = "users"
NOT_EMBEDDED = "not embedded"


class ItemFields(NamedTuple):
    namespace: tuple[str, ...]
    key: str
    value: dict[str, Any]
    created_at: datetime
    updated_at: datetime

    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        namespace, key, value, *times = json.loads(payload[STORE_ITEM])
        return cls(tuple(namespace), key, value, *map(datetime.fromisoformat, times))

    def to_payload(self, text: str, status: str) -> dict[str, Any]:
        """Return the payload. `text` is what the store embeds, and `status` names its vector."""
        prefixes = [json.dumps(self.namespace[:depth]) for depth in range(len(self.namespace) + 1)]
        return {
            "kind": STORE_ITEM,
            # One string, so that Qdrant neither rounds numbers nor interprets field names.
            STORE_ITEM: json.dumps(self, default=to_jsonable_python),
            "text": text,
            "time": self.updated_at.timestamp(),
            POSITION_KEY_FIELD: prefixes,
            "status": status if text else NOT_EMBEDDED,
        }


def derive_item_id(namespace: tuple[str, ...], key: str) -> str:
    return derive_id(STORE_ITEM, namespace, key)


def encode_label(name: str) -> str:
    """Percent-encode `name`, including dots, which a namespace label cannot contain."""
    return quote(name, safe="").replace(".", "%2E")
