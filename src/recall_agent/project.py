"""Discovery of the project's agent, through `langgraph.json` in the working directory.

The library never imports an agent directly. It loads the graph that the file names, and `GUIDE`
from the module `memory` in that graph's package.
"""

import json
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recall_agent.client.memory import Memory
from recall_agent.errors import SettingsError
from recall_agent.memory.extraction.schema import Guide
from recall_agent.settings import Settings

if TYPE_CHECKING:
    from langgraph.pregel import Pregel

CONFIG_PATH = Path("langgraph.json")
TEMPLATE_GRAPH = "recall_agent.agent.graph:graph"


def open_memory(settings: Settings | None = None) -> Memory:
    """Open a `Memory` with the project's `GUIDE`. This blocks."""
    return Memory.open(settings=settings, guide=load_guide())


@cache
def shared_memory() -> Memory:
    """Return the process-wide `Memory` of a server. The first call opens it, and blocks."""
    return open_memory()


def load_graph() -> Pregel[Any, Any, Any, Any]:
    from langgraph.pregel import Pregel

    module, name = _resolve_graph_location()
    graph = getattr(import_module(module), name, None)
    if not isinstance(graph, Pregel):
        raise SettingsError(f"{CONFIG_PATH} names {module}:{name}, which is not a compiled graph.")
    return graph


def load_guide() -> Guide | None:
    package = _resolve_graph_location()[0].rpartition(".")[0]
    module = f"{package}.memory".lstrip(".")
    return getattr(import_module(module), "GUIDE", None) if find_spec(module) else None


def _resolve_graph_location() -> tuple[str, str]:
    """Return the graph's module and attribute names, extending `sys.path` if necessary."""
    target, _, name = _load_graph_path().rpartition(":")
    if not target.endswith(".py"):
        is_in_src = Path("src", target.partition(".")[0]).is_dir()
        root, module = Path("src" if is_in_src else ".").resolve(), target
    else:
        file = Path(target).resolve()
        root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
        module = ".".join(file.relative_to(root).with_suffix("").parts)
    if not find_spec(module.partition(".")[0]):
        sys.path.append(str(root))
    if not find_spec(module.partition(".")[0]):
        raise SettingsError(f"Cannot find {target}, which {CONFIG_PATH} names. Run `uv sync`.")
    return module, name


def load_project_config() -> dict[str, Any] | None:
    """Parse `langgraph.json`. Returns None if there is none, or if it is another project's."""
    content = CONFIG_PATH.read_bytes() if CONFIG_PATH.is_file() else b""
    if "recall_agent" not in content.decode(json.detect_encoding(content), "replace"):
        return None
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise SettingsError(f"Cannot read the graphs in {CONFIG_PATH}: {error!r}") from None


def _load_graph_path() -> str:
    """Return the path of the graph `agent`, or else of the first graph.

    Returns `TEMPLATE_GRAPH` outside a recall-agent project, so that unrelated code is never
    imported.
    """
    if (config := load_project_config()) is None:
        return TEMPLATE_GRAPH
    try:
        graphs = config["graphs"]
        entry = graphs.get("agent") or next(iter(graphs.values()))
        return str(entry["path"] if isinstance(entry, dict) else entry)
    except (LookupError, TypeError, AttributeError, StopIteration) as error:
        raise SettingsError(f"Cannot read the graphs in {CONFIG_PATH}: {error!r}") from None
