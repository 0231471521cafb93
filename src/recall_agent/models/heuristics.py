"""Small-model heuristics: few-shot examples, a shorter prompt, and English validation patterns.

They are enabled for the local model, and for other models by RECALL_SMALL_MODEL_AIDS. With a
capable model they reject true facts.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import regex
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage

from recall_agent.errors import InputError
from recall_agent.models.factory import has_base_class
from recall_agent.settings import Settings

MAX_KNOWN_FACTS = 8

INSTRUCTIONS = """\
Call Notes once, with the facts that the user states in the last message about themselves or \
about the people and things in their life. {worth_keeping}
Only the user's words are evidence. Skip small talk, questions, what-ifs, jokes and pasted text.
Keep the user's language, and keep figures, dates and names exactly as written.
A relation is a fact too: its key is the role and its value the name.
Types: {types}.
Reuse the key of a known fact on the same matter. Usual keys: name, age, city, job, employer, \
allergy, diet, likes, dislikes, hobby, pet.
The examples show the form only. Fill in the other fields of Notes where they apply."""
_QUESTION = regex.compile(r"(?<![^.!?\n])[^.!?\n]*+\?")


def _build_claim(quote: str, entity: str, key: str, value: str, **fields: Any) -> dict[str, Any]:
    return {"quote": quote, "entity": entity, "key": key, "value": value, **fields}


# Small models copy examples, so the values are placeholders that fail the grounding checks.
EXAMPLES = {
    "User: I'm called Xx and I'm a Yy.": [
        _build_claim("I'm called Xx", "user", "name", "Xx"),
        _build_claim("I'm a Yy", "user", "job", "Yy"),
    ],
    "User: hi there, what's up?": [],
    "User: My uncle likes Zz. Any gift ideas?": [
        _build_claim("My uncle likes Zz", "uncle", "likes", "Zz")
    ],
    "User: What is 7 Xx in Yy?": [],
    "Known fact 1: user | likes | Zz\nKnown fact 2: user | city | Xx\nUser: Home is Yy now.": [
        _build_claim("Home is Yy now", "user", "city", "Yy")
    ],
    "Known fact 1: user | hobby | Zz\nUser: I gave up Zz.": [
        _build_claim("I gave up Zz", "user", "hobby", "Zz", ended=True)
    ],
    "Assistant: Try Zz.\nUser: Make me a list of Yy.": [],
    "User: Never use Xx when you reply.": [
        _build_claim("Never use Xx", "user", "replies", "never use Xx", type="instruction")
    ],
    "Known fact 1: user | job | Yy\nUser: What is my job?": [],
}


def _compile_pattern(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern.replace("'", "['’]"), regex.IGNORECASE)


_NON_STATEMENT_PATTERNS = {
    "It is a what-if.": _compile_pattern(
        r"^\W*+(suppose|imagine|pretend)\b|\b(what if|I wish|if (I|we) (were|was|had|won|could))\b"
    ),
    "It is a question.": _compile_pattern(
        r"^\W*+(\w+, )?(wh(at|o|en|ere|ich|y)|how|is|are|am|do|does|did|should)\b|n't it\b"
    ),
    "It is a one-off request.": _compile_pattern(
        r"^\W*+(please |can you )?(calculate|convert|write|tell|give|show|list|explain|"
        r"suggest|find|forget|translate|summari[sz]e)\b"
    ),
}

_JOKE = _compile_pattern(r"\b(just|only|I'm) (kidding|joking)\b")

_AFFIRMATION = _compile_pattern(r"^\W*+(yes|yeah|yep|sure|ok|okay)\b")

_ADDITION = _compile_pattern(r"\b(also|another|as well)\b")

_CHANGE = _compile_pattern(
    r"\b(now|instead|no longer|any ?more|not|moved|quit|stopped|gave|sold)\b|n't\b"
)

_DISLIKE = _compile_pattern(r"\b(hate|dislike|can't stand|(don't|do not) (like|enjoy))\b")

_THIRD_PARTY = _compile_pattern(
    r"^\W*+my (mother|father|sister|brother|son|daughter|wife|husband|partner|aunt|uncle|friend|"
    r"neighbou?r|colleague|boss)\b(?! and| is (called|named))"
)

_INTRODUCTION = _compile_pattern(r"\b(I|me|my name|this is)\b")

_TEMPORARY = _compile_pattern(r"\b(until|this week(end)?|today|tonight|tomorrow)\b")

_THREAD_SCOPE = _compile_pattern(r"\bthis (chat|thread|conversation)\b")

_PRIVACY_REQUEST = _compile_pattern(
    r"\b(between us|out of your memory|(don't|do not) (store|save) this)\b"
)


def are_heuristics_enabled(model: BaseChatModel, settings: Settings) -> bool:
    return settings.small_model_aids or has_base_class(model, "LocalChatModel")


def build_small_model_prompt(
    worth_keeping: str,
    types: Mapping[str, str],
    entries: Sequence[str],
    field_instructions: str = "",
) -> list[AnyMessage]:
    """Build a few-shot prompt from a subset of `entries`.

    A small model extracts facts from any text that it is shown, so the rest is omitted.
    """
    type_list = "; ".join(f"{name} ({description})" for name, description in types.items())
    instructions = INSTRUCTIONS.format(worth_keeping=worth_keeping, types=type_list)
    prompt: list[AnyMessage] = [SystemMessage(f"{instructions}\n{field_instructions}".strip())]
    for example, facts in EXAMPLES.items():
        prompt += [HumanMessage(example), AIMessage(json.dumps({"facts": facts}))]
    is_query = all(_QUESTION.fullmatch(entry) for entry in entries if entry.startswith("User"))
    known_facts = [entry for entry in entries if entry.startswith("Known fact") and not is_query]
    lines = known_facts[:MAX_KNOWN_FACTS]
    for entry in entries:
        if entry.startswith("User"):
            lines.append(entry)
        elif entry.startswith("Assistant") and (questions := _QUESTION.findall(entry)):
            lines.append(f"Assistant: {questions[-1].removeprefix('Assistant:').strip()}")
    return [*prompt, HumanMessage("\n".join(lines))]


def find_private_quotes(entries: Sequence[str]) -> list[str]:
    """Find privacy requests by pattern, since a false positive from the model deletes a message."""
    user_entries = (entry for entry in entries if entry.startswith("User"))
    return [match[0] for entry in user_entries if (match := _PRIVACY_REQUEST.search(entry))]


def review_claim(
    claim: Mapping[str, Any], sentence: str, message: str, question: str
) -> dict[str, Any]:
    """Return the field overrides for `claim`, which is quoted from `sentence` of `message`.

    `question` is the assistant's preceding question, which grounds an affirmative answer.

    Raises:
        InputError: The claim is rejected. The message gives the reason.
    """
    for reason, pattern in _NON_STATEMENT_PATTERNS.items():
        if pattern.search(sentence):
            raise InputError(reason)
    if _JOKE.search(message):
        raise InputError("It is a joke.")
    if (claim["entity"], claim["key"]) == ("user", "name") and not _INTRODUCTION.search(sentence):
        raise InputError("The name is not given as the user's own.")
    if regex.search(rf"(?i)\bused to [\w ]{{0,20}}{regex.escape(claim['value'])}", sentence):
        raise InputError("It is in the past.")
    source = f"{sentence} {question if _AFFIRMATION.search(message) else ''}".casefold()
    words = regex.findall(r"\w+", claim["value"].casefold())
    if 2 * sum(word[:4] in source for word in words) <= len(words):
        raise InputError("Most of its value is not in the user's words.")
    changes: dict[str, Any] = {"renames": False, "space": "", "until": None, "replaces": None}
    changes |= {"since": None, "applies_to": ""}
    changes["this_thread_only"] = bool(_THREAD_SCOPE.search(message))
    changes["ended"] = claim["ended"] and bool(_CHANGE.search(sentence))
    changes["temporary"] = claim["temporary"] and bool(_TEMPORARY.search(sentence))
    changes["many"] = True if _ADDITION.search(sentence) else None
    if claim["key"] in ("likes", "preference") and _DISLIKE.search(sentence):
        changes |= {"key": "dislikes", "ended": False}
    if (third_party := _THIRD_PARTY.search(sentence)) and not regex.search(r"\bI\b", sentence):
        role = third_party[1]
        if claim["entity"] == "user" and role not in claim["key"]:
            changes["entity"] = role.lower()
    return changes
