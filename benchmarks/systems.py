"""Adapters that give recall-agent and the baselines one interface and the same embedder."""

import os
import tempfile
import warnings
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from langchain_core.embeddings import Embeddings

from benchmarks.datasets import History, Observation
from recall_agent import Memory, Message, UserMemory
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.records import Source, derive_passage_id
from recall_agent.settings import Settings
from recall_agent.storage.embedder import Embedder
from recall_agent.storage.protocol import DenseVector
from recall_agent.text.analyzer import STOP_WORDS

MAX_CONTEXT_CHARACTERS = 4_000
BASELINE_RESULT_LIMIT = 60


class SearchResult(NamedTuple):
    context: str
    message_ids: list[str]
    """In descending order of score."""
    fact_source_ids: frozenset[str] = frozenset()
    """The ids of the source messages of the facts in `context`."""


class System(Protocol):
    async def add(self, messages: Sequence[Message]) -> None: ...

    async def search(self, query: str) -> SearchResult: ...


class SharedEmbedder(Embedder):
    """The configured embedder, with an optional embedding cache for untimed work."""

    def __init__(self) -> None:
        super().__init__(Settings())
        self._cache: dict[str, array[float]] | None = None

    @contextmanager
    def cache_embeddings(self) -> Iterator[None]:
        self._cache = {}
        yield
        self._cache = None

    def embed_query(self, text: str) -> DenseVector:
        # Bypass the embedder's own cache, from which one system would get another's embedding.
        if self._cache is None:
            return self._embed([text], as_query=True)[0]
        return self.embed_documents([text])[0]

    def embed_documents(self, texts: Sequence[str]) -> list[DenseVector]:
        if self._cache is None:
            return super().embed_documents(texts)
        uncached_texts = list(set(texts).difference(self._cache))
        for text, vector in zip(
            uncached_texts, super().embed_documents(uncached_texts), strict=True
        ):
            self._cache[text] = array("f", vector.values)
        return [DenseVector(self.vector_name, self._cache[text].tolist()) for text in texts]


EMBEDDER = SharedEmbedder()


class BaselineEmbeddings(Embeddings):
    def embed_query(self, text: str) -> list[float]:
        return EMBEDDER.embed_query(text).values

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [vector.values for vector in EMBEDDER.embed_documents(texts)]


@dataclass
class RecallAgent:
    user: UserMemory
    uses_search: bool = False

    async def add(self, messages: Sequence[Message]) -> None:
        await self.user.add_messages(messages)

    async def add_observations(self, observations: Sequence[Observation]) -> None:
        """Store each observation as a fact with its message as the source."""
        facts = []
        for entity, text, message in observations:
            passage_id = derive_passage_id(message.thread, message.id)
            source = Source(thread=message.thread, message_id=message.id, passage_id=passage_id)
            fields = {"text": text, "at": message.at, "source": source, "many": True}
            facts.append(build_fact(self.user.repository, entity, "note", text, **fields))
        await self.user._run(add_facts, facts, "observed")

    async def search(self, query: str) -> SearchResult:
        if self.uses_search:
            recall = await self.user.search(query, max_tokens=MAX_CONTEXT_CHARACTERS // 4)
        else:
            recall = await self.user.recall(query, max_tokens=MAX_CONTEXT_CHARACTERS // 4)
        ids = [id for item in recall.items for id in item.message_ids]
        facts = [item for item in recall.items if item.kind == "fact"]
        return SearchResult(
            recall.text, ids, frozenset(id for fact in facts for id in fact.message_ids)
        )


@dataclass
class LangGraphStore:
    store: Any

    async def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.store.put(("user",), message.id, {"line": _format_dated_line(message)})

    async def search(self, query: str) -> SearchResult:
        results = self.store.search(("user",), query=query, limit=BASELINE_RESULT_LIMIT)
        return _pack_context([(result.key, result.value["line"]) for result in results])


@dataclass
class Mem0:
    memory: Any

    async def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            line = _format_dated_line(message)
            self.memory.add(line, user_id="user", metadata={"source": message.id}, infer=False)

    async def search(self, query: str) -> SearchResult:
        results = self.memory.search(
            query, filters={"user_id": "user"}, top_k=BASELINE_RESULT_LIMIT
        )
        return _pack_context(
            [(result["metadata"]["source"], result["memory"]) for result in results["results"]]
        )


def _format_dated_line(message: Message) -> str:
    return (
        f"[{message.at.day} {message.at:%B %Y}] {message.name or message.role}: {message.content}"
    )


def _pack_context(ranked_lines: list[tuple[str, str]]) -> SearchResult:
    """Pack `ranked_lines` in order, skipping any line that exceeds the remaining budget."""
    context = ""
    for _, line in ranked_lines:
        if len(context) + len(line) <= MAX_CONTEXT_CHARACTERS:
            context += line + "\n"
    return SearchResult(context.rstrip(), [id for id, _ in ranked_lines])


@asynccontextmanager
async def open_recall_agent(*, uses_search: bool = False) -> AsyncIterator[RecallAgent]:
    with tempfile.TemporaryDirectory() as directory:
        async with Memory.open(directory) as memory:
            memory.embedder = EMBEDDER
            yield RecallAgent(memory.user("user"), uses_search)


@asynccontextmanager
async def open_history(
    history: History, directory: Path | None = None
) -> AsyncIterator[RecallAgent]:
    """Open a memory that holds `history`. One in `directory` is imported once, and kept."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        async with Memory.open(directory or temporary_directory) as memory:
            memory.embedder = EMBEDDER
            system = RecallAgent(memory.user(history.name))
            if not system.user.repository.count_records("message"):
                await system.add(history.messages)
                await system.add_observations(history.observations)
            yield system


@asynccontextmanager
async def open_langgraph_store() -> AsyncIterator[System]:
    from langgraph.store.memory import InMemoryStore

    index = {"dims": EMBEDDER.vector_space.size, "embed": BaselineEmbeddings(), "fields": ["line"]}
    yield LangGraphStore(InMemoryStore(index=index))


@asynccontextmanager
async def open_mem0() -> AsyncIterator[System]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=directory)
        warnings.filterwarnings("ignore", "Payload indexes have no effect")
        import spacy
        from fastembed import SparseTextEmbedding
        from mem0 import Memory as Mem0Memory

        if not spacy.util.is_package("en_core_web_sm"):
            raise SystemExit("mem0 needs spaCy's en_core_web_sm for full retrieval quality.")
        qdrant = {"path": f"{directory}/qdrant", "embedding_model_dims": EMBEDDER.vector_space.size}
        embedder = {"model": BaselineEmbeddings()}
        memory = Mem0Memory.from_config(
            {
                "vector_store": {"provider": "qdrant", "config": qdrant},
                "embedder": {"provider": "langchain", "config": embedder},
                "llm": {"provider": "openai", "config": {"api_key": "never-called"}},
                "history_db_path": f"{directory}/history.db",
            }
        )
        # Provide the stop-word list: if its download fails, mem0 silently disables BM25.
        Path(directory, "english.txt").write_text("\n".join(STOP_WORDS))
        bm25 = SparseTextEmbedding("Qdrant/bm25", specific_model_path=directory)
        memory.vector_store._bm25_encoder = bm25
        yield Mem0(memory)
        memory.vector_store.client.close()


RECALL_AGENT, BASELINES = "recall-agent", ("mem0", "langgraph-store")
SYSTEMS: dict[str, Callable[[], AbstractAsyncContextManager[System]]] = {
    RECALL_AGENT: open_recall_agent,
    "mem0": open_mem0,
    "langgraph-store": open_langgraph_store,
    "search": partial(open_recall_agent, uses_search=True),
}
