"""Purges deleted text from the SQLite file that holds a user's terminal threads.

The checkpointer can neither prune nor join a transaction, so this works on its two tables.
"""

import asyncio
import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import DeltaChannelHistory, empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import add_messages

from recall_agent.errors import StorageError
from recall_agent.langgraph_compat import (
    DELTA_CHANNEL_METADATA_KEY,
    TASKS_CHANNEL,
    get_messages_delta_reducer,
)
from recall_agent.memory.repository import RecordRepository
from recall_agent.threads.deletions import ThreadDeletions, TombstoneIndex
from recall_agent.threads.metadata import MessageMetadata, get_message_time, split_turns
from recall_agent.threads.protocol import SavedThread, purge_saved_thread
from recall_agent.threads.purge import (
    is_state_purged,
    mask_message,
    purge_thread_state,
    strip_derived_text,
)

type CheckpointKey = tuple[str, str, str]

_KEY_NAMES = ("thread_id", "checkpoint_ns", "checkpoint_id")
_KEY_COLUMNS = ", ".join(_KEY_NAMES)
_WHERE_KEY = f"WHERE ({_KEY_COLUMNS}) = (?, ?, ?)"
# The chat resumes only from a thread's latest checkpoint, and those of its running subgraphs.
_SELECT_RESUMABLE = f"""
SELECT {_KEY_COLUMNS} FROM checkpoints AS head WHERE thread_id = ? AND checkpoint_id >= (
    SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = head.thread_id
    AND checkpoint_ns IN (head.checkpoint_ns, iif(instr(head.checkpoint_ns, ':'), '', NULL))
) ORDER BY checkpoint_ns
"""

_serde = JsonPlusSerializer()

BUSY_TIMEOUT_SECONDS = 60


def purge_thread_file(repository: RecordRepository, path: Path) -> None:
    """Purge in one transaction, so that a crash loses nothing. A chat may have the file open."""
    try:
        with connect_sqlite(path) as database:
            saver = SqliteSaver(database)
            saver.setup()  # It commits, so it must precede the transaction.
            with database:
                database.execute("BEGIN IMMEDIATE")
                asyncio.run(_purge_threads(SqliteThreadStore(saver), TombstoneIndex(repository)))
            vacuum_sqlite(database)
    except sqlite3.Error as error:
        raise StorageError(
            f"Memory has forgotten it, but the chat's threads in {path} may not have: {error}"
        ) from error


async def _purge_threads(store: SqliteThreadStore, index: TombstoneIndex) -> None:
    for thread_id in await store.list_thread_ids():
        await purge_saved_thread(store, thread_id, index)


class _Head(NamedTuple):
    """A checkpoint that the chat can resume from."""

    key: CheckpointKey
    parent_id: str
    checkpoint: Any
    histories: dict[str, DeltaChannelHistory]
    """Those of the delta channels that `checkpoint` holds no value of."""

    @property
    def chat_state(self) -> dict[str, Any] | None:
        """The state, unless a subgraph keeps something else under the name `messages`."""
        state: dict[str, Any] = self.checkpoint["channel_values"]
        messages = state.get("messages")
        is_chat = isinstance(messages, list) and all(isinstance(m, BaseMessage) for m in messages)
        return state if messages and is_chat else None


class SqliteThreadStore:
    """The `ThreadStore` of the terminal chat. Its methods block, in the caller's transaction."""

    def __init__(self, saver: SqliteSaver) -> None:
        self._saver, self._database = saver, saver.conn

    async def list_thread_ids(self) -> list[str]:
        return [
            id for (id,) in self._database.execute("SELECT DISTINCT thread_id FROM checkpoints")
        ]

    async def load_state(self, thread_id: str) -> SavedThread:
        """Return no watermark: an open chat can save a turn that it began before any purge."""
        states = (head.chat_state for head in self._load_heads(thread_id))
        # A running subgraph has messages that its parent has yet to receive.
        messages = {m.id: m for state in states if state for m in state["messages"]}
        return SavedThread({"messages": [*messages.values()]}, None)

    async def replace_history(self, thread_id: str, deletions: ThreadDeletions) -> None:
        database, kept_keys = self._database, set()
        for head in self._load_heads(thread_id):
            if (state := head.chat_state) and not is_state_purged(state, deletions):
                _apply_update(state, purge_thread_state(state, deletions))
                _purge_writes(database, head.key, state, deletions)
            _save_checkpoint(database, head.key, head.checkpoint)
            kept_keys.add(head.key)
            if head.histories:
                parent_key = (thread_id, head.key[1], head.parent_id)
                _squash_histories(database, parent_key, head.histories)
                kept_keys.add(parent_key)
        for table in ("checkpoints", "writes"):
            query = f"SELECT {_KEY_COLUMNS} FROM {table} WHERE thread_id = ?"
            keys = set(database.execute(query, [thread_id]))
            database.executemany(f"DELETE FROM {table} {_WHERE_KEY}", keys - kept_keys)

    def _load_heads(self, thread_id: str) -> list[_Head]:
        keys = self._database.execute(_SELECT_RESUMABLE, [thread_id]).fetchall()
        return [*map(self._load_head, keys)]

    def _load_head(self, key: CheckpointKey) -> _Head:
        columns = "parent_checkpoint_id, metadata, type, checkpoint"
        row = self._database.execute(f"SELECT {columns} FROM checkpoints {_WHERE_KEY}", key)
        parent_id, metadata, *serialized = row.fetchone()
        checkpoint = _serde.loads_typed(tuple(serialized))
        state = checkpoint["channel_values"]
        delta_channels = {"messages", *json.loads(metadata).get(DELTA_CHANNEL_METADATA_KEY, ())}
        histories = dict(
            self._saver.get_delta_channel_history(
                config={"configurable": dict(zip(_KEY_NAMES, key, strict=True))},
                channels=[*delta_channels & checkpoint["channel_versions"].keys() - state.keys()],
            )
        )
        _materialize_messages(state, histories)
        return _Head(key, parent_id, checkpoint, histories)


def _materialize_messages(state: dict[str, Any], histories: dict[str, DeltaChannelHistory]) -> None:
    """Make `state["messages"]` a plain list, which a `DeltaChannel` reads as a snapshot.

    If the list is replayed from `histories["messages"]`, that history is removed.
    """
    channel: DeltaChannel[Any] = DeltaChannel(get_messages_delta_reducer())
    if "messages" in state:
        state["messages"] = channel.from_checkpoint(state["messages"]).get()
    if not (history := histories.get("messages")):
        return
    channel = channel.from_checkpoint(history.get("seed"))
    if not any(map(_has_message, [channel.get(), *(value for *_, value in history["writes"])])):
        return  # A subgraph may keep anything under this name.
    with suppress(ValueError, NotImplementedError):  # An entry is not a message.
        channel.replay_writes(history["writes"])
        state["messages"] = add_messages([], channel.get())
        del histories["messages"]


def _has_message(value: Any) -> bool:
    return any(isinstance(v, BaseMessage) for v in (value if isinstance(value, list) else [value]))


def _squash_histories(
    database: sqlite3.Connection, key: CheckpointKey, histories: dict[str, DeltaChannelHistory]
) -> None:
    """Replace the checkpoint at `key` with a root that holds only `histories`.

    The reducers of these channels are unknown, so their writes are kept, in replay order.
    """
    seeds = {name: history["seed"] for name, history in histories.items() if "seed" in history}
    _save_checkpoint(database, key, {**empty_checkpoint(), "id": key[2], "channel_values": seeds})
    database.execute(f"UPDATE checkpoints SET parent_checkpoint_id = NULL {_WHERE_KEY}", key)
    database.execute(f"DELETE FROM writes {_WHERE_KEY}", key)
    writes = [write for history in histories.values() for write in history["writes"]]
    database.executemany(
        f"INSERT INTO writes ({_KEY_COLUMNS}, task_id, idx, channel, type, value) "
        "VALUES (?, ?, ?, 'squashed', ?, ?, ?, ?)",
        [
            (*key, index, channel, *_serde.dumps_typed(value))
            for index, (_, channel, value) in enumerate(writes)
        ],
    )


def _save_checkpoint(database: sqlite3.Connection, key: CheckpointKey, checkpoint: Any) -> None:
    database.execute(
        f"UPDATE checkpoints SET type = ?, checkpoint = ? {_WHERE_KEY}",
        (*_serde.dumps_typed(checkpoint), *key),
    )


def _apply_update(state: dict[str, Any], update: dict[str, Any]) -> None:
    if new := {message.id: message for message in update.pop("messages", [])}:
        state["messages"] = [new.get(message.id, message) for message in state["messages"]]
    if "memory" in update:
        update["memory"] = state["memory"] | update["memory"]
    state |= update


def _purge_writes(
    database: sqlite3.Connection,
    key: CheckpointKey,
    state: dict[str, Any],
    deletions: ThreadDeletions,
) -> None:
    """Purge a checkpoint's pending writes: an interrupt, and the results of finished tools."""
    if MessageMetadata(state["messages"][-1]).is_deleted:
        state.pop(TASKS_CHANNEL, None)
        database.execute(f"DELETE FROM writes {_WHERE_KEY}", key)
    matcher = deletions.build_matcher(get_message_time(split_turns(state["messages"])[-1][0]))

    def purge_result(result: ToolMessage) -> BaseMessage:
        return mask_message(strip_derived_text(result), matcher)

    query = f"SELECT rowid, type, value FROM writes {_WHERE_KEY} AND channel = 'messages'"
    for row, kind, value in database.execute(query, key).fetchall():
        if isinstance(results := _serde.loads_typed((kind, value)), list):
            results = [purge_result(m) if isinstance(m, ToolMessage) else m for m in results]
            database.execute(
                "UPDATE writes SET type = ?, value = ? WHERE rowid = ?",
                (*_serde.dumps_typed(results), row),
            )


def connect_sqlite(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS))


def vacuum_sqlite(database: sqlite3.Connection) -> None:
    """Rewrite the file and truncate its write-ahead log, both of which keep deleted rows."""
    database.execute("VACUUM")
    is_blocked, *_ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_blocked:
        raise sqlite3.OperationalError("another connection holds a read transaction")
