"""Upgrades the indexed names of facts to NFC. Formats 1 and 2 indexed them as written."""

import logging
import threading
import unicodedata

from cachetools import TTLCache, cached

from recall_agent.errors import StorageError
from recall_agent.memory.records import FORMAT_VERSION, Fact
from recall_agent.memory.records.base import GROUP_KEY_FIELD, PARTITION_FIELD, Partition
from recall_agent.storage.protocol import HEADER_ID, Backend, Payload, match_any, scan_points

# The stored name of the header field that marks an upgraded collection.
_UPGRADED_FIELD = "nfc_names"
_COMPARED_FIELDS = ("entity", "key", "value", "retracts", GROUP_KEY_FIELD)

logger = logging.getLogger(__name__)


def upgrade_name_index(backend: Backend, key: str) -> None:
    """Upgrade the collection `key` once. A failure, such as a full disk, does not prevent reads."""
    try:
        _upgrade_collection(backend, key)
    except StorageError as error:
        logger.warning("The name index was not upgraded: %s", error)


@cached(TTLCache(maxsize=10_000, ttl=3_600), lock=threading.Lock())
def _upgrade_collection(backend: Backend, key: str) -> None:
    collection = backend.get_collection(key)
    header = next((point.payload for point in collection.get([HEADER_ID])), None)
    if not header or header.get(_UPGRADED_FIELD) or header["format"] > FORMAT_VERSION:
        return
    points = scan_points(collection, [match_any("kind", Fact.get_kind())])
    for fact in [Fact.model_validate(p.payload) for p in points if not _is_nfc(p.payload)]:
        fields = fact.build_index_fields()
        patch = {name: fields[name] for name in (GROUP_KEY_FIELD, "entities")}
        if collection.count([match_any(GROUP_KEY_FIELD, fact.fact_key)]):
            # It may now repeat or invalidate another version, so the next read reconciles its key.
            patch |= {"status": "new", PARTITION_FIELD: Partition.UNRECONCILED_FACT}
        collection.patch({fact.id: patch})
    # Until the first write upgrades the format, an earlier release can still add names in NFD.
    if header["format"] == FORMAT_VERSION:
        collection.patch({HEADER_ID: {_UPGRADED_FIELD: True}})


def _is_nfc(payload: Payload) -> bool:
    return all(unicodedata.is_normalized("NFC", payload.get(name, "")) for name in _COMPARED_FIELDS)
