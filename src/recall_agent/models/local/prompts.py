"""Message and tool conversion for a model with three roles and no native tool calling."""

import re
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

Json = dict[str, Any]
Chat = list[dict[str, str]]

ROLES = {"human": "user", "ai": "assistant"}
# Without these bounds, a small model repeats itself indefinitely.
SCHEMA_BOUNDS: dict[str, Json] = {
    "string": {"maxLength": 200},
    "array": {"maxItems": 5},
    "object": {"additionalProperties": False},
}
SINGLE_LINE_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The model never calls a tool unless forced, so a pattern on the user's message selects one. The
# default matches a sentence that starts with the tool's name or asks to use it.
DEFAULT_TRIGGER = r"(^|[.!?,] |\b(please|now|(can|could) you|use|use the) ){name}\b"
TOOL_TRIGGERS = {
    "calculate": r"\d ?[+*^×] ?\d|\d [-/x] \d|\bcalculate\b",
    "date_and_time": r"\bwhat time is it\b",
    "forget": DEFAULT_TRIGGER.format(name="forget") + r"(?! (about )?it\b)",
    # Never triggered: extraction does the work of these two after the reply.
    "remember": r"(?!)",
    "correct": r"(?!)",
}
BACK_REFERENCE = re.compile(r"\b(that|this)\W*(please\W*)?$", re.I)
ARGUMENTS_PROMPT = "Fill in this tool's JSON with the user's own words.\n{name}: {description}"
# The model would echo the agent's tags, and the context that precedes the user's text.
CONTEXT_PREFIX = re.compile(r"(?P<recalled><\w+>\n[\s\S]*?\n\n)?\((?P<today>Today is .*)\)\s*")
MARKUP = re.compile(r"<(memory|profile|this_chat|summary|plan)>|\n</\w+>|(?<=\n)# ")


def convert_to_chat(messages: list[BaseMessage]) -> Chat:
    """Convert `messages` to the three roles that the model's chat template supports."""
    parts = []
    for message in messages:
        # The tokenizer would read `<|im_end|>` in a user's text as the end of the message.
        text = message.text.replace("<|", "< |").encode(errors="replace").decode()
        if message.type == "tool":
            text = f"The tool {message.name} answered: {text}"
        elif message.type == "human" and (context := CONTEXT_PREFIX.match(text)):
            parts.append(("system", f"{context['today']}\n{context['recalled'] or ''}"))
            text = text[context.end() :]
        parts.append((ROLES.get(message.type, "system"), text))
    return [
        {"role": role, "content": MARKUP.sub(r"\1", text).strip() if role == "system" else text}
        for role, text in parts
        if text
    ]


def find_requested_tool(tools: Sequence[Json], chat: Chat) -> tuple[Json, Chat] | None:
    """Return the tool that the last user message requests, and a prompt for its arguments."""
    user_texts = [message["content"] for message in chat if message["role"] == "user"]
    for tool in tools if user_texts else ():
        default = DEFAULT_TRIGGER.format(name=tool["name"].replace("_", "[ _]"))
        if re.search(TOOL_TRIGGERS.get(tool["name"], default), text := user_texts[-1], re.I):
            schema = tool["parameters"]
            names = schema.get("required") or list(schema["properties"])[:1]
            required = {name: schema["properties"][name] for name in names}
            request = " ".join(user_texts[-2:]) if BACK_REFERENCE.search(text) else text
            return tool | {"parameters": schema | {"properties": required, "required": names}}, [
                {"role": "system", "content": ARGUMENTS_PROMPT.format(**tool)},
                {"role": "user", "content": request},
            ]
    return None


def add_schema_bounds(schema: Any) -> Any:
    if isinstance(schema, list):
        return [add_schema_bounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return SCHEMA_BOUNDS.get(str(schema.get("type")), {}) | {
        k: add_schema_bounds(v) for k, v in schema.items()
    }
