"""Describes the documented API as JSON. `api-0.3.0.json` is its output on commit e8c1db4.

Usage: python api_snapshot.py > FILE
"""

import asyncio
import inspect
import json
from importlib import import_module

import typer
from pydantic import BaseModel

from recall_agent import Memory
from recall_agent.agent.graph import graph
from recall_agent.agent.state import State
from recall_agent.agent.tools import TOOLS
from recall_agent.cli import app as command_line
from recall_agent.server.app_factory import create_app
from recall_agent.server.mcp import create_server
from recall_agent.settings import Settings

# What the manual, the notebooks, langgraph.json, the Dockerfile or a generated project import.
DOCUMENTED_NAMES = {
    "": """FACT_TYPES Guide Memory MemoryMiddleware Message UserMemory
        Memory.open Memory.close Memory.user Memory.space Memory.users Memory.spaces
        Memory.chat_model
        UserMemory.add_messages UserMemory.recall UserMemory.search UserMemory.set_fact
        UserMemory.contribute UserMemory.correct UserMemory.retract UserMemory.facts
        UserMemory.profile UserMemory.profile_as UserMemory.history UserMemory.neighbourhood
        UserMemory.add_document UserMemory.documents UserMemory.forget_document
        UserMemory.feedback UserMemory.episodes UserMemory.get UserMemory.page UserMemory.counts
        UserMemory.why UserMemory.forget UserMemory.erase UserMemory.consolidate UserMemory.export
        UserMemory.import_file UserMemory.reembed UserMemory.learn UserMemory.id""",
    "agent.context": "Context Context.of",
    "agent.graph": "build_graph graph",
    "agent.memory": "GUIDE",
    "agent.state": "State",
    "agent.tools": "TOOLS",
    "cli": "main",
    "conversation": """MEMORY_TOOLS Conversation MemoryState PlanStep RunOptions Update begin_turn
        end_turn from_outside gave_up input_of open_conversation reply shorten_history
        store_and_learn trusted user_memory with_memory
        Conversation.memory Conversation.settings Conversation.request Conversation.steps_taken
        Conversation.now""",
    "errors": "RecallError InputError NotFoundError SettingsError ModelError ModelOutputError",
    "memory.redaction": "redact secrets_in",
    "memory.transfer": "SAMPLE",
    "project": "open_memory shared_memory",
    "server.store": "open_store user_namespace",
    "server.upkeep": "graph",
    "settings": "Settings",
    "storage.embedder": "Embedder Embedder.vector_space",
    "testing": """ScriptedModel.will ScriptedModel.always ScriptedModel.last_prompt
        ScriptedModel.verify call calls claim notes picks""",
}
# Their constructors are not documented: instances come from a factory.
OPAQUE_CLASSES = {"Memory", "UserMemory", "Conversation"}


def describe_parameters(function):
    """Map each parameter to its position, or else its kind, and its default."""
    described = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described[parameter.kind.name] = {"required": False}
            continue
        described[parameter.name] = {"required": parameter.default is parameter.empty}
        if is_positional:
            described[parameter.name]["position"] = index
        if isinstance(parameter.default, str | int | float | None):
            described[parameter.name]["default"] = parameter.default
    return described


def describe_object(module_name, dotted_name):
    found = import_module(f"recall_agent.{module_name}".rstrip("."))
    for name in dotted_name.split("."):
        found = getattr(found, name)
    is_class = inspect.isclass(found)
    if is_class and issubclass(found, BaseModel):
        return {name: {"required": f.is_required()} for name, f in found.model_fields.items()}
    if is_class and (issubclass(found, Exception | dict) or dotted_name in OPAQUE_CLASSES):
        return {}
    is_callable = is_class or inspect.isfunction(found) or inspect.ismethod(found)
    return describe_parameters(found) if is_callable else {}


def describe_schema(schema, definitions):
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]]
    required = schema.get("required", [])
    return {name: {"required": name in required} for name in schema.get("properties", {})}


def describe_routes():
    openapi = create_app(Memory(Settings())).openapi()
    definitions, routes = openapi["components"]["schemas"], {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            parameters = operation.get("parameters", [])
            routes[f"{method.upper()} {path}"] = {
                **{f"{p['in']} {p['name']}": {"required": p["required"]} for p in parameters},
                **describe_schema(body.get("schema", {}), definitions),
            }
    return routes


def describe_result_fields():
    """The field names of the models that routes return. The Python API returns the same ones."""
    schemas = create_app(Memory(Settings())).openapi()["components"]["schemas"]
    names = "Fact Passage Episode Bookmark Document AuditEntry Recall Item Page Why Graph"
    return {name: dict.fromkeys(schemas[name]["properties"], True) for name in names.split()}


def describe_commands():
    return {
        name: {
            option: {"required": parameter.required}
            for index, parameter in enumerate(command.params)
            for option in (
                [*parameter.opts, *parameter.secondary_opts]
                if parameter.param_type_name == "option"
                else [f"argument {index}"]
            )
        }
        for name, command in typer.main.get_command(command_line).commands.items()
    }


def describe_api():
    mcp_tools = asyncio.run(create_server(None).list_tools())
    return {
        "python": {
            f"recall_agent.{module}".rstrip(".") + f":{name}": describe_object(module, name)
            for module, names in DOCUMENTED_NAMES.items()
            for name in names.split()
        },
        "routes": describe_routes(),
        "commands": describe_commands(),
        "mcp tools": {tool.name: describe_schema(tool.input_schema, {}) for tool in mcp_tools},
        "agent tools": {
            tool.name: describe_schema(tool.tool_call_schema.model_json_schema(), {})
            for tool in TOOLS
        },
        "names": {
            "nodes": dict.fromkeys(graph.nodes, True),
            "state": dict.fromkeys(State.__annotations__, True),
            **describe_result_fields(),
        },
    }


if __name__ == "__main__":
    print(json.dumps(describe_api(), indent=1, sort_keys=True))
