"""Generates docs/reference/ from the docstrings, `.env.example`, the commands and the routes.

Usage: uv run scripts/build_reference.py [--check]
"""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import griffe
import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from recall_agent import Memory
from recall_agent.cli import app as command_line
from recall_agent.server.app_factory import create_app
from recall_agent.settings import Settings

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "docs/reference"
COMMAND = "uv run scripts/build_reference.py"
VALIDATION_TYPES = ("Annotated", "InstanceOf")
INTERNAL_MARKER = "Internal to this package."

# The public names of each module. None selects its `__all__`, or else all that it defines.
PUBLIC_NAMES: dict[str, list[str] | None] = {
    "recall_agent": None,
    "recall_agent.errors": None,
    "recall_agent.settings": ["Settings"],
    "recall_agent.project": ["open_memory", "shared_memory"],
    "recall_agent.agent.graph": ["build_graph"],
    "recall_agent.agent.context": ["Context"],
    "recall_agent.conversation": None,
    "recall_agent.server.store": ["open_store", "user_namespace"],
    "recall_agent.memory.redaction": ["redact", "secrets_in"],
    "recall_agent.testing": None,
}
# By default, a class shows its fields and the members that have a docstring.
PUBLIC_MEMBERS = {
    "Conversation": ["memory", "settings", "request", "steps_taken", "now"],
    "MemoryMiddleware": [],
    "ScriptedModel": ["will", "always", "last_prompt", "verify"],
    "Settings": ["load"],
}
INTERNAL_MEMBERS = {"backend", "with_start_time"}
# A result type shows only its fields, and these properties.
RESULT_PROPERTIES = {"counts", "ends_at", "prompt", "valid_from"}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table without its empty columns, or "" if there are no `rows`."""
    if not (rows := list(rows)):
        return ""
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]

    def format_row(row: Sequence[str]) -> str:
        cells = (" ".join(row[index].split()).replace("|", r"\|") for index in columns)
        return f"| {' | '.join(cells)} |"

    return "\n".join([format_row(header), "|---" * len(columns) + "|", *map(format_row, rows)])


def format_code(value: object) -> str:
    return "" if value is None or value == "" else f"`{value}`"


# The Python API.


@cache
def load_package() -> griffe.Module:
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    return griffe.load("recall_agent", docstring_parser="google", docstring_options=options)


def get_definition(path: str) -> griffe.Object:
    member = load_package().modules_collection[path]
    return member.final_target if member.is_alias else member


def format_type(annotation: str | griffe.Expr | None) -> str:
    """Format `annotation` with our type aliases expanded, and no validation metadata."""
    if not isinstance(annotation, griffe.Expr):
        return annotation or ""
    if isinstance(annotation, griffe.ExprName):
        for definition in list_named_definitions(annotation):
            if not definition.is_class:
                return format_type(definition.value)
        return annotation.name.replace("BaseUserMemory", "UserMemory | SyncUserMemory")
    if isinstance(annotation, griffe.ExprSubscript) and str(annotation.left) in VALIDATION_TYPES:
        return format_type(getattr(annotation.slice, "elements", [annotation.slice])[0])
    return "".join(map(format_type, annotation.iterate(flat=False)))


def format_docstring(member: griffe.Object, *, has_field_table: bool = False) -> Iterator[str]:
    for section in member.docstring.parsed if member.docstring else []:
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" if not has_field_table:
                rows = [(f"`{item.name}`", item.description) for item in section.value]
                yield format_table(("Parameter", "Description"), rows)
            case "returns" | "yields" as kind:
                text = " ".join(item.description for item in section.value)
                yield f"**{kind.capitalize()}:** {text}"
            case "raises":
                items = (f"`{item.annotation}`: {item.description}" for item in section.value)
                yield f"**Raises:** {' '.join(items)}"


def format_signature(name: str, function: griffe.Function) -> str:
    parts, has_star = [], False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not has_star:
            parts.append("*")
        has_star = has_star or parameter.kind.value in ("keyword-only", "variadic positional")
        default = f" = {parameter.default}" if parameter.default and not stars else ""
        parts.append(f"{stars}{parameter.name}: {format_type(parameter.annotation)}{default}")
    prefix = "async " * ("async" in function.labels) + name
    suffix = "" if function.name == "__init__" else f" -> {format_type(function.returns)}"
    signature = f"{prefix}({', '.join(parts)}){suffix}"
    if len(signature) > 100:
        signature = f"{prefix}(\n{''.join(f'    {part},\n' for part in parts)}){suffix}"
    # The language is not `python`, which marks the examples that the tests run.
    return f"```py\n{signature}\n```"


def format_default(field: FieldInfo | None) -> str:
    if not field or field.default_factory:
        return ""
    return "required" if field.is_required() else format_code(repr(field.default))


def list_public_members(cls: griffe.Class, *, is_result: bool = False) -> list[griffe.Object]:
    members: dict[str, griffe.Object] = {}
    for base in (*reversed(cls.mro()), cls):
        end_line = base.lineno + base.source.partition(f"# {INTERNAL_MARKER}")[0].count("\n")
        members |= {n: m for n, m in base.members.items() if (m.lineno or 0) <= end_line}
    if cls.name in PUBLIC_MEMBERS:
        return [members[name] for name in PUBLIC_MEMBERS[cls.name]]
    has_fields = is_data_class(cls)

    def is_public(name: str, member: griffe.Object) -> bool:
        docstring = member.docstring.value if member.docstring else ""
        if name.startswith("_") or name.isupper() or name in INTERNAL_MEMBERS:
            return False
        if has_fields and member.is_attribute and "property" not in member.labels:
            return bool(member.annotation)
        return name in RESULT_PROPERTIES if is_result else docstring not in ("", INTERNAL_MARKER)

    return [member for name, member in members.items() if is_public(name, member)]


def is_data_class(cls: griffe.Class) -> bool:
    is_handle = cls.name.endswith("UserMemory")
    if "dataclass" in cls.labels and not is_handle:
        return True
    return issubclass(resolve_name(cls.path), BaseModel | dict | list | tuple)


def describe_fields(cls: griffe.Class, members: Sequence[griffe.Object], is_input: bool) -> str:
    value = resolve_name(cls.path)
    fields = value.model_fields if issubclass(value, BaseModel) else {}
    sections = cls.docstring.parsed if cls.docstring else []
    arguments = {
        item.name: item.description
        for section in sections
        if section.kind.value in ("parameters", "attributes")
        for item in section.value
    }
    rows = []
    for member in members:
        field = fields.get(member.name)
        description = member.docstring.value if member.docstring else field and field.description
        default = format_default(field) if is_input else ""
        description = arguments.get(member.name) or description or ""
        type_name = format_code(format_type(member.annotation))
        rows.append((f"`{member.name}`", type_name, default, description))
    return format_table(("Attribute", "Type", "Default", "Description"), rows)


def describe_class(cls: griffe.Class, *, is_result: bool = False) -> Iterator[str]:
    members = list_public_members(cls, is_result=is_result)
    attributes = [member for member in members if member.is_attribute]
    yield f"### `{cls.name}`"
    if (constructor := cls.members.get("__init__")) and constructor.lineno:
        yield format_signature(cls.name, constructor)
    if issubclass(value := resolve_name(cls.path), Exception):
        yield f"A subclass of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    yield from format_docstring(cls, has_field_table=bool(attributes))
    yield describe_fields(cls, attributes, is_input=not is_result)
    for method in sorted((m for m in members if m.is_function), key=lambda m: m.name):
        yield f"#### `{cls.name}.{method.name}`"
        yield format_signature(method.name, method)
        yield from format_docstring(method)


def list_public_objects(module_name: str) -> list[griffe.Object]:
    if names := PUBLIC_NAMES[module_name] or getattr(import_module(module_name), "__all__", None):
        return [get_definition(f"{module_name}.{name}") for name in names]
    members = get_definition(module_name).members.values()
    return [m for m in members if not (m.is_alias or m.is_private) and m.docstring]


def find_result_types(roots: Sequence[griffe.Class]) -> list[griffe.Class]:
    """Return the data classes that the annotations in `roots` name, directly or not."""
    found: dict[str, griffe.Class] = {}
    queue = [member for cls in roots for member in list_public_members(cls)]
    while queue:
        member = queue.pop()
        if member.is_class and member.path not in found and is_data_class(member):
            found[member.path] = member
            queue += list_public_members(member, is_result=True)
            for base in member.bases:
                queue += list_named_definitions(getattr(base, "slice", None))
        elif member.is_function:
            queue += list_named_definitions(member.returns)
            for parameter in member.parameters:
                queue += list_named_definitions(parameter.annotation)
        elif not member.is_class:
            is_alias = member.parent.is_module
            queue += list_named_definitions(member.value if is_alias else member.annotation)
    engine_types = (cls for path, cls in found.items() if path.startswith("recall_agent.memory."))
    return sorted(engine_types, key=lambda cls: cls.name)


def list_named_definitions(annotation: str | griffe.Expr | None) -> list[griffe.Object]:
    """Return this package's classes and type aliases that `annotation` names."""
    parts = annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else []
    paths = (part.canonical_path for part in parts if isinstance(part, griffe.ExprName))
    definitions = (get_definition(p) for p in paths if re.fullmatch(r"recall_agent[\w.]+", p))
    return [member for member in definitions if not member.is_function]


def build_python_page() -> Iterator[str]:
    objects = {name: list_public_objects(name) for name in PUBLIC_NAMES}
    yield "# Python API"
    links = (f"[`{name}`](#{name.replace('.', '')})" for name in objects)
    yield f"Modules: {', '.join(links)}. See also the [result types](#result-and-option-types)."
    for module_name, members in objects.items():
        yield f"## `{module_name}`"
        for member in members:
            if member.is_class:
                yield from describe_class(member)
                continue
            yield f"### `{member.name}`"
            if member.is_function:
                yield format_signature(member.name, member)
            elif not member.docstring:
                value = resolve_name(member.path)
                text = json.dumps(value, indent=4) if isinstance(value, dict) else member.value
                yield f"```py\n{member.name} = {text}\n```"
            yield from format_docstring(member)
    yield "## Result and option types"
    roots = [get_definition(f"recall_agent.{name}") for name in ("Memory", "UserMemory")]
    for cls in find_result_types(roots):
        if cls not in objects["recall_agent"]:
            yield from describe_class(cls, is_result=True)


# Settings, commands and routes.


def build_settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Set these in the environment or in `.env`. As a keyword argument of `Settings`, a name is "
        "in lower case and has no `RECALL_`."
    )
    for section in re.split(r"(?m)^## ", (ROOT / ".env.example").read_text())[1:]:
        title, *lines = section.splitlines()
        rows, comments, description = [], [], ""
        for line in filter(None, lines):
            if match := re.fullmatch(r"(?:# )?([A-Z_]+)=(.*)", line):
                # A variable with no comment of its own shares the previous one.
                description, comments = " ".join(comments) or "As above.", []
                rows.append((f"`{match[1]}`", format_code(match[2]), description))
            else:
                comments.append(line.removeprefix("# "))
        yield f"## {title}"
        yield format_table(("Variable", "Default", "Description"), rows)


def build_commands_page() -> Iterator[str]:
    yield "# Commands"
    group: Any = typer.main.get_command(command_line)
    for name, command in sorted(group.commands.items()):
        context = command.context_class(command)
        usage = " ".join(["recall-agent", name, *command.collect_usage_pieces(context)])
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        yield f"## `{name}`"
        yield f"```text\n{usage}\n```"
        yield inspect.cleandoc(command.help or "")
        yield format_table(("Option", "Description"), ((f"`{a}`", b) for a, b in records))


def format_schema_type(schema: dict[str, Any]) -> str:
    if reference := schema.get("$ref"):
        return reference.rpartition("/")[2]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(format_schema_type, choices))
    if values := schema.get("enum"):
        return " | ".join(f'"{value}"' for value in values)
    if "items" in schema:
        return f"array[{format_schema_type(schema['items'])}]"
    return schema.get("format") or schema.get("type", "any")


def build_routes_page() -> Iterator[str]:
    yield "# HTTP routes"
    yield "A running server has the full schemas, with those of the responses, at `/docs`."
    openapi = create_app(Memory(Settings(_env_file=None))).openapi()
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            fields = [
                (item["name"], item["in"], item["required"], item["schema"])
                for item in operation.get("parameters", [])
            ]
            content = operation.get("requestBody", {}).get("content", {})
            if body := content.get("application/json"):
                model_name = format_schema_type(body["schema"]).removesuffix(" | null")
                schema = openapi["components"]["schemas"][model_name]
                fields += [
                    (name, "body", name in schema.get("required", []), field)
                    for name, field in schema["properties"].items()
                ]
            yield f"## `{method.upper()} {path}`"
            yield operation.get("description", "")
            rows = (
                (
                    f"`{name}`",
                    location,
                    format_code(format_schema_type(field)),
                    "required" if is_required else format_code(field.get("default")),
                    field.get("description", ""),
                )
                for name, location, is_required, field in fields
            )
            yield format_table(("Field", "In", "Type", "Default", "Description"), rows)


PAGE_BUILDERS = {
    "python.md": build_python_page,
    "settings.md": build_settings_page,
    "commands.md": build_commands_page,
    "routes.md": build_routes_page,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="Fail if a page is out of date.")
    is_check = parser.parse_args().check
    for name, build_page in PAGE_BUILDERS.items():
        blocks = [f"<!-- Generated by `{COMMAND}`. Do not edit. -->", *filter(None, build_page())]
        path, text = OUTPUT_DIRECTORY / name, "\n\n".join(blocks) + "\n"
        if not is_check:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date. Run `{COMMAND}`.")


if __name__ == "__main__":
    main()
