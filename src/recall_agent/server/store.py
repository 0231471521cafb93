"""Memory as LangGraph's store, for Studio, the SDK's store calls and `runtime.store`.

Under `user_namespace(user_id)`, the namespaces `facts`, `messages` and `episodes` are the memory
itself. Any other holds ordinary items, stored in the user's collection and erased with it.
Under `build_space_namespace(name)`, those three and `documents` are a space's memory.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any, cast
from urllib.parse import unquote

from langgraph.config import get_config
from langgraph.store.base import (
    NOT_PROVIDED,
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    validate_op_namespace,
)

from recall_agent.client.access import SpaceMember
from recall_agent.client.memory import Memory
from recall_agent.client.sync import run_sync
from recall_agent.errors import InputError
from recall_agent.memory.records.store_items import USERS, encode_label
from recall_agent.project import shared_memory
from recall_agent.server.store_items import (
    ItemCollection,
    Namespace,
    RecordNamespaces,
    filter_items,
)
from recall_agent.storage.protocol import HEADER_ID

# A stored name: the first label of a space's namespace.
SPACES = "spaces"
# The collection for namespaces that belong to no user.
COMMON_COLLECTION_KEY = "store"
MAX_RESULTS = 10_000
# The `configurable` key that may hold an encoded user id, for namespace templates.
USER_LABEL_KEY = "user_label"


def user_namespace(user_id: str) -> Namespace:
    """Return the store namespace prefix of a user.

    Args:
        user_id: The user's id, not encoded.

    Returns:
        `("users", label)`, where `label` is the percent-encoded id.
    """
    return USERS, encode_label(user_id)


def build_space_namespace(name: str) -> Namespace:
    return SPACES, encode_label(name)


def open_store() -> MemoryStore:
    """Open the project's shared memory as a LangGraph store.

    Returns:
        The store.

    Raises:
        SettingsError: A setting is invalid.
    """
    return MemoryStore(shared_memory())


class MemoryStore(BaseStore):
    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return run_sync(self.abatch(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        for op in ops:
            _validate_op(op)
        return [await self._execute_with_encoded_id(op) for op in ops]

    async def aput(self, *args: Any, ttl: Any = None, **kwargs: Any) -> None:
        # `BaseStore` would raise `NotImplementedError`, which the server reports as status 500.
        _reject_ttl(ttl)
        await super().aput(*args, **kwargs)

    async def _execute_with_encoded_id(self, op: Op) -> Result:
        """Execute `op`, whose user label may be an id as it is. Results keep that label."""
        root = _get_namespace(op)[:2]
        if not _is_user_root(op) or unquote(root[1]) != root[1]:
            return await self._execute_op(op)
        result = await self._execute_op(_replace_root(op, user_namespace(root[1])))
        if isinstance(op, ListNamespacesOp):
            return [(*root, *labels[2:])[: op.max_depth] for labels in cast(list[Any], result)]
        for item in result if isinstance(result, list) else [result]:
            if isinstance(item, Item):
                item.namespace = (*root, *item.namespace[2:])
        return result

    async def _execute_op(self, op: Op) -> Result:
        if isinstance(op, SearchOp | ListNamespacesOp):
            results = self._search(op) if isinstance(op, SearchOp) else self._list_namespaces(op)
            return (await results)[op.offset : op.offset + op.limit]
        if not (records := self._resolve_scope(op.namespace)):
            return await self.memory.run_in_executor(self._execute_item_op, None, op)
        owner, kind = records.owner, records.kinds.get(tuple(op.namespace))
        match op, op.namespace[2:]:
            case GetOp(), _ if kind:
                return await records.get(kind, op.key)
            case PutOp(), _ if kind:
                await records.put(kind, op, owner)
            case PutOp(), ["facts", author] if owner.space:  # `auth` appends the author.
                await records.put("fact", op, SpaceMember(owner, unquote(author)))
            case _:
                # A space holds no ordinary items, since they have no author for erasure to match.
                scope = None if owner.space else records
                return await self.memory.run_in_executor(self._execute_item_op, scope, op)
        return None

    def _execute_item_op(self, scope: RecordNamespaces | None, op: GetOp | PutOp) -> Result:
        items = self._get_item_collection(scope)
        if isinstance(op, GetOp):
            return items.get(op.namespace, op.key)
        items.put(op)
        if scope and op.value is not None and not items.collection.get([HEADER_ID]):
            items.collection.upsert([scope.owner.repository.build_header()])
        return None

    async def _search(self, op: SearchOp) -> list[SearchItem]:
        prefix, filter, limit = tuple(op.namespace_prefix), op.filter or {}, op.offset + op.limit

        def search_items(scope: RecordNamespaces | None) -> list[SearchItem]:
            candidates = self._get_item_collection(scope).search(prefix, op.query, limit)
            return filter_items(candidates, filter, limit)

        items = []
        for scope in await self._list_scopes(prefix):
            items += await self.memory.run_in_executor(search_items, scope)
            items += await scope.search(prefix, op.query, filter, limit) if scope else []
        items.sort(key=lambda i: (i.score is not None, i.score, i.updated_at), reverse=True)
        return items

    async def _list_namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        conditions = op.match_conditions or ()
        prefix, namespaces = _get_namespace(op), set()
        for scope in await self._list_scopes(prefix):
            namespaces |= await self.memory.run_in_executor(
                lambda scope: self._get_item_collection(scope).list_namespaces(prefix), scope
            )
            namespaces |= await scope.list_namespaces() if scope else set()
        matching = (n for n in namespaces if all(_matches_condition(n, c) for c in conditions))
        return sorted({namespace[: op.max_depth] for namespace in matching})

    def _resolve_scope(self, namespace: Namespace) -> RecordNamespaces | None:
        root = tuple(namespace[:2])
        if len(root) < 2 or root[0] not in (USERS, SPACES):
            return None
        get_memory = self.memory.space if root[0] == SPACES else self.memory.user
        return RecordNamespaces(get_memory(unquote(root[1]), actor="store"), root)

    async def _list_scopes(self, prefix: Namespace) -> list[RecordNamespaces | None]:
        """List the scopes that can hold items under `prefix`. None is the common collection."""
        if records := self._resolve_scope(prefix):
            return [None, records] if records.owner.space else [records]
        users = await self.memory.users() if prefix in ((), (USERS,)) else []
        spaces = await self.memory.spaces() if prefix in ((), (SPACES,)) else []
        roots = [*map(user_namespace, users), *map(build_space_namespace, spaces)]
        return [None, *map(self._resolve_scope, roots)]

    def _get_item_collection(self, scope: RecordNamespaces | None) -> ItemCollection:
        if scope:
            return ItemCollection(scope.owner.repository.collection, self.memory.embedder)
        collection = self.memory.backend.get_collection(COMMON_COLLECTION_KEY)
        return ItemCollection(collection, self.memory.embedder)


def _get_namespace(op: Op) -> Namespace:
    """Return the namespace of `op`, or its prefix up to the first wildcard."""
    if isinstance(op, ListNamespacesOp):
        paths = (c.path for c in op.match_conditions or () if c.match_type == "prefix")
        return tuple(takewhile(lambda label: label != "*", next(paths, ())))
    return tuple(op.namespace_prefix if isinstance(op, SearchOp) else op.namespace)


def _is_user_root(op: Op) -> bool:
    return len(namespace := _get_namespace(op)) > 1 and namespace[0] == USERS


def _replace_root(op: Op, root: Namespace) -> Op:
    old_root = _get_namespace(op)[:2]

    def replace(labels: Iterable[str]) -> Namespace:
        labels = tuple(labels)
        return (*root, *labels[2:]) if labels[:2] == old_root else labels

    if isinstance(op, ListNamespacesOp):
        conditions = (c._replace(path=replace(c.path)) for c in op.match_conditions or ())
        return op._replace(match_conditions=tuple(conditions))
    if isinstance(op, SearchOp):
        return op._replace(namespace_prefix=replace(op.namespace_prefix))
    return op._replace(namespace=replace(op.namespace))


def _validate_op(op: Op) -> None:
    validate_op_namespace(op)
    if isinstance(op, PutOp):
        _reject_ttl(op.ttl)
    elif not isinstance(op, GetOp) and (
        min(op.offset, op.limit) < 0 or op.offset + op.limit > MAX_RESULTS
    ):
        raise InputError(f"Offset and limit together must be from 0 to {MAX_RESULTS:,}.")
    if _is_user_root(op):
        _validate_user_label(_get_namespace(op)[1])


def _validate_user_label(label: str) -> None:
    """Raise `InputError` if `label` has percent escapes and could name two different users."""
    if (user_id := unquote(label)) == label:
        return
    if label != encode_label(user_id):
        raise InputError(f"This user's namespace must be encoded as {user_namespace(user_id)}.")
    # A namespace template, such as langmem's, copies an id from `configurable` with no encoding.
    # The id `a%7Cb` would then reach the namespace of the user `a|b`.
    configurable = {}
    with suppress(RuntimeError):  # Outside a run.
        configurable = get_config().get("configurable", {})
    for key, value in configurable.items():
        if isinstance(value, str) and value == label and key != USER_LABEL_KEY:
            raise InputError(
                f"configurable[{key!r}] has a percent escape, so it is ambiguous as a namespace "
                f"label. Set {USER_LABEL_KEY!r} to user_namespace(user_id)[1], and use that key."
            )


def _reject_ttl(ttl: Any) -> None:
    if ttl not in (None, NOT_PROVIDED):
        raise InputError("This store does not support `ttl`. Nothing was stored.")


def _matches_condition(namespace: Namespace, condition: MatchCondition) -> bool:
    length = len(condition.path)
    is_prefix = condition.match_type == "prefix"
    labels = namespace[:length] if is_prefix else namespace[::-1][:length][::-1]
    pairs = zip(condition.path, labels, strict=False)
    return len(labels) == length and all(expected in ("*", label) for expected, label in pairs)
