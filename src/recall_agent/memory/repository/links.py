"""Links between a space and its members. A link holds a hash of the user id, never the id.

A user's memory can have one link too, `COMMITMENTS`, which means that it may have open commitments.

An author link is written before the contribution and is not deleted with it, so that it also covers
a restored backup. It is readable without opening the space: with embedded storage it is a file in
the space's directory, which a copy includes, and on a server a point in one extra collection.
A space is skipped only if it has the `COMPLETE` link, which means that all its authors are linked.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, cast

from recall_agent.errors import StorageError
from recall_agent.memory.records import Fact, derive_id
from recall_agent.memory.records.base import GROUP_KEY_FIELD, POSITION_KEY_FIELD
from recall_agent.memory.records.facts import derive_author_key
from recall_agent.memory.repository.queries import RecordReader
from recall_agent.settings import SPACE_KEY_PREFIX, derive_user_key
from recall_agent.storage.protocol import (
    HEADER_ID,
    PAGE_SIZE,
    Point,
    match_any,
    parse_owner,
    scan_points,
)

if TYPE_CHECKING:
    from recall_agent.memory.repository import RecordRepository

logger = logging.getLogger(__name__)

# Stored names. A reader link is a point in the space's collection, but not a record.
READER_KIND = "reader"
LINKS_COLLECTION_KEY = "links"
LINK_FILE_SUFFIX = ".link"
COMPLETE = "complete"
COMMITMENTS = "commitments"
# Releases that write an earlier format do not link authors, and refuse a space of this format.
FIRST_LINKED_FORMAT = 3


def link_authors(space: RecordReader, user_ids: Iterable[str]) -> None:
    _add_links(space, [*map(derive_author_key, user_ids)])


def mark_links_complete(space: RecordReader) -> None:
    _add_links(space, [COMPLETE])


def backfill_author_links(space: RecordReader) -> None:
    """Link every author in `space`, and mark it complete. A failure only costs later searches."""
    try:
        if space.load_header().get("format", 0) >= FIRST_LINKED_FORMAT:
            link_authors(space, {fact.author for fact in space.scan(Fact) if fact.author})
            mark_links_complete(space)
    except StorageError as error:
        logger.warning("%s", error)


def find_space_keys(user: RecordRepository) -> dict[str, bool]:
    """Map the key of each space that `user` may have written to, to whether it is complete."""
    if not (keys := user.backend().list_keys(SPACE_KEY_PREFIX)):
        return {}
    # Read `COMPLETE` first: a concurrent backfill writes it last.
    complete = _find_linked_keys(user, COMPLETE, keys)
    if _has_separate_links(user) and user.is_erased_since(user.started_at):
        # An erasure trusts no link, since a space may have been restored from any snapshot.
        return {key: key in complete for key in keys}
    linked = _find_linked_keys(user, derive_author_key(user.user_id), keys)
    return {key: key in complete for key in keys if key in linked or key not in complete}


def link_commitments(user: RecordReader) -> None:
    _add_links(user, [COMMITMENTS])


def unlink_commitments(user: RecordReader) -> None:
    if user.settings.qdrant_url:
        collection = user.backend().get_collection(LINKS_COLLECTION_KEY)
        collection.delete([derive_id("link", user.key, COMMITMENTS)])
    else:
        path = _get_shards_directory(user) / user.key / (COMMITMENTS + LINK_FILE_SUFFIX)
        path.unlink(missing_ok=True)


def find_keys_with_commitments(repository: RecordReader) -> set[str]:
    """Return the keys of the users who may have open commitments, without opening any memory."""
    return _find_linked_keys(repository, COMMITMENTS, repository.backend().list_keys())


def link_reader(space: RecordReader, user_id: str) -> None:
    """Store a reader link in `space`, unless the link exists or the space does not."""
    user_key = derive_user_key(user_id)
    link = Point(derive_id(READER_KIND, user_key), {"kind": READER_KIND, GROUP_KEY_FIELD: user_key})
    if [point.id for point in space.collection.get([HEADER_ID, link.id])] == [HEADER_ID]:
        space.collection.upsert([link])


def list_reader_keys(space: RecordReader) -> list[str]:
    links = scan_points(space.collection, [match_any("kind", READER_KIND)])
    return [link.payload[GROUP_KEY_FIELD] for link in links]


def list_user_keys(repository: RecordReader) -> list[str]:
    owners = repository.backend().list_owners()
    return [derive_user_key(name) for kind, name in owners if kind == "user"]


def has_unlinked_records(space: RecordReader, ids: Sequence[str]) -> bool:
    """Return whether any of the records `ids` was stored by a release that linked no readers."""
    points = (point for batch in batched(ids, PAGE_SIZE) for point in space.collection.get(batch))
    return any(point.payload.get("format", 0) < FIRST_LINKED_FORMAT for point in points)


def load_owner_name(repository: RecordReader, key: str) -> str | None:
    """Return the user id or space name of the collection `key`, or None if it has no header."""
    headers = repository.backend().get_collection(key).get([HEADER_ID])
    return parse_owner(headers[0].payload).name if headers else None


def _has_separate_links(repository: RecordReader) -> bool:
    """Return whether a space can be restored without its links."""
    settings = repository.settings
    return bool(settings.qdrant_url) and settings.qdrant_layout != "shared"


def _add_links(space: RecordReader, names: Sequence[str]) -> None:
    if not names:
        return
    if not space.settings.qdrant_url:
        _write_link_files(_get_shards_directory(space) / space.key, names)
        return
    collection = space.backend().get_collection(LINKS_COLLECTION_KEY)
    links = {derive_id("link", space.key, name): name for name in names}
    if missing_ids := links.keys() - {point.id for point in collection.get([*links])}:
        collection.prepare(space.embedder.vector_space)
        collection.upsert(
            [
                Point(id, {GROUP_KEY_FIELD: links[id], POSITION_KEY_FIELD: space.key})
                for id in missing_ids
            ]
        )


def _find_linked_keys(repository: RecordReader, name: str, keys: Sequence[str]) -> set[str]:
    """Return the keys, among the space `keys`, that have the link `name`."""
    if not repository.settings.qdrant_url:
        directory = _get_shards_directory(repository)
        return {key for key in keys if (directory / key / (name + LINK_FILE_SUFFIX)).exists()}
    collection = repository.backend().get_collection(LINKS_COLLECTION_KEY)
    links = scan_points(collection, [match_any(GROUP_KEY_FIELD, name)])
    return {link.payload[POSITION_KEY_FIELD] for link in links}.intersection(keys)


def _get_shards_directory(repository: RecordReader) -> Path:
    # Edge is slow to import, and a deployment with a Qdrant server does not need it.
    from recall_agent.storage.edge.directory import DataDirectory
    from recall_agent.storage.edge.shard_lock import SHARDS_DIR

    return cast(DataDirectory, repository.backend()).root / SHARDS_DIR


def _write_link_files(directory: Path, names: Sequence[str]) -> None:
    from recall_agent.storage.edge.files import write_json

    try:
        for path in (directory / (name + LINK_FILE_SUFFIX) for name in names):
            if not path.exists():
                directory.mkdir(exist_ok=True)
                write_json(path, True)
    except OSError as error:
        raise StorageError(f"Cannot write an author link in {directory}: {error}") from error
