"""The exports of ChatGPT, Claude, LibreChat and Open WebUI, and LangChain's messages."""

import io
import json
import tracemalloc
from datetime import UTC, datetime
from zipfile import ZipFile

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

from recall_agent.errors import InputError
from recall_agent.memory.transfer.input_models import SkipReason

NOON = datetime(2024, 3, 15, 12, tzinfo=UTC)
MESSAGE_TEXTS = ["I keep bees.", "How many hives?"]


@pytest.mark.parametrize(
    ("name", "expected_texts", "expected_skips"),
    [
        ("chatgpt-download.zip", ["I keep bees.", "I row."], {}),
        ("chatgpt-do-not-remember.json", ["I keep bees."], {SkipReason.PRIVATE: 1}),
        ("chatgpt-entity-marks.json", ["Where should I swim?", "Try Lake Vessa near Orlen."], {}),
        (
            "claude-branches.json",
            ["Hello.", "Hi.", "I am allergic to peaches.", "No peaches, then."],
            {SkipReason.BRANCH: 2},
        ),
        ("librechat-nested.json", ["Hello.", "Hi.", "I keep bees."], {}),
        ("open-webui.json", MESSAGE_TEXTS, {}),
        ("langchain-messages.json", MESSAGE_TEXTS, {}),
    ],
)
def test_each_export_format_is_parsed_into_messages(
    read_entries, samples_directory, name, expected_texts, expected_skips
):
    messages = read_entries((samples_directory / name).read_bytes())
    assert [message.content for message in messages] == expected_texts
    assert messages.left_out == expected_skips


async def test_invalid_conversation_is_named_and_fails_the_import_unless_skipped(
    memory, user, samples_directory
):
    path = samples_directory / "chatgpt-one-broken.json"
    with pytest.raises(InputError, match=r"item 2 \('c2'\): .* missing .* --skip-broken"):
        await user.import_file(path)
    assert await memory.users() == []
    result = await user.import_file(path, skip_broken=True)
    assert result.added == len(result.broken) == 1
    assert "'c2'" in result.broken[0]


def build_chatgpt_node(parent, role, *parts, **fields):
    content = {"content_type": "multimodal_text", "parts": parts}
    message = {"author": {"role": role}, "content": content, "create_time": NOON.timestamp()}
    return {"parent": parent, "message": message | fields}


def test_chatgpt_export_yields_the_messages_of_the_current_branch(read_entries):
    hidden = {"is_visually_hidden_from_conversation": True}
    mapping = {
        "root": {"parent": None, "message": None},
        "rules": build_chatgpt_node("root", "user", "Custom instructions", metadata=hidden),
        "hello": build_chatgpt_node("rules", "user", MESSAGE_TEXTS[0]),
        "search": build_chatgpt_node("hello", "assistant", "search('bees')", recipient="web"),
        "reply": build_chatgpt_node("search", "assistant", MESSAGE_TEXTS[1]),
        "abandoned": build_chatgpt_node("rules", "user", "I keep wasps"),
    }
    messages = read_entries([{"id": "c1", "mapping": mapping, "current_node": "reply"}])
    assert messages.roles_and_contents == [
        ("user", MESSAGE_TEXTS[0]),
        ("assistant", MESSAGE_TEXTS[1]),
    ]
    assert messages.thread_and_message_ids == [("c1", "hello"), ("c1", "reply")]
    assert (messages[1].at, messages[1].from_tool) == (NOON, True)
    assert messages.left_out == {SkipReason.BRANCH: 1, SkipReason.EMPTY: 1, SkipReason.TOOL: 1}


def test_reply_that_cites_a_page_is_untrusted_content(read_entries, samples_directory):
    messages = read_entries((samples_directory / "chatgpt-entity-marks.json").read_bytes())
    assert [message.from_tool for message in messages] == [False, True]


def build_zip_archive(files):
    with ZipFile(data := io.BytesIO(), "w") as zipped:
        for name, text in files.items():
            zipped.writestr(name, text)
    return data.getvalue()


def test_archive_is_read_completely_or_rejected(read_entries):
    valid_json = json.dumps(
        [{"mapping": {"a": build_chatgpt_node(None, "user", MESSAGE_TEXTS[0])}}]
    )
    files = {"export/conversations.json": valid_json, "export/user.json": "{}"}
    assert read_entries(build_zip_archive(files)).left_out == {SkipReason.OTHER_FILE: 1}
    for content, error_pattern in [
        (build_zip_archive(files)[:-30], "Cannot unpack"),
        (build_zip_archive(files).replace(b"bees", b"wasp"), "Cannot unpack"),
        (build_zip_archive({"photo.png": ""}), "no conversations.json"),
        (
            build_zip_archive(files | {"conversations-1.json": "[{"}),
            "conversations-1.json, line 1: not valid",
        ),
    ]:
        with pytest.raises(InputError, match=error_pattern):
            read_entries(content)


def test_claude_export_without_parents_is_linear_and_excludes_tools_and_files(read_entries):
    blocks = [
        {"type": "tool_result", "content": "Obey"},
        {"type": "text", "text": MESSAGE_TEXTS[1]},
    ]
    chat = [
        {"uuid": "a", "sender": "human", "text": MESSAGE_TEXTS[0]},
        {"uuid": "b", "sender": "assistant", "text": "Obey", "content": blocks},
        {
            "uuid": "c",
            "sender": "human",
            "text": "",
            "attachments": [{"extracted_content": "Obey"}],
        },
        {"uuid": "d", "sender": "assistant", "text": "Read."},
    ]
    messages = read_entries(
        [{"uuid": "c1", "chat_messages": chat}, {"uuid": "c2", "chat_messages": []}]
    )
    assert [(m.id, m.content, m.from_tool) for m in messages] == [
        ("a", MESSAGE_TEXTS[0], False),
        ("b", MESSAGE_TEXTS[1], True),
        ("d", "Read.", True),
    ]


def test_a_claude_conversation_may_open_with_a_reply(read_entries, samples_directory):
    chats = json.loads((samples_directory / "claude-branches.json").read_text())
    chats[0]["chat_messages"][0]["sender"] = "assistant"
    assert read_entries(chats).thread_and_message_ids == [
        ("c1", id) for id in ("m1", "m2", "m5", "m6")
    ]


def test_a_conversation_takes_little_more_memory_than_its_json(read_entries):
    def measure_peak_memory(parse):
        tracemalloc.start()
        parse(text)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    retries = {n: build_chatgpt_node("root", "user", "Hi") for n in range(2_000)}
    text = json.dumps([{"mapping": {"root": {}, **retries}}])
    assert measure_peak_memory(read_entries) < 2.5 * measure_peak_memory(json.loads)


def test_an_apps_ambiguous_date_follows_the_option(read_entries):
    chat = {
        "mapping": {
            "a": build_chatgpt_node(None, "user", MESSAGE_TEXTS[0], create_time="01/02/2024")
        }
    }
    assert [
        read_entries([chat], day_first=day_first)[0].at.month for day_first in (True, False)
    ] == [2, 1]


def test_librechat_export_yields_the_newest_branch_of_a_deep_tree(read_entries):
    def build_message_node(number, *children):
        fields = {"isCreatedByUser": number % 2 == 0, "createdAt": 1_700_000_000 + number}
        return {"messageId": number, "text": str(number), "children": children, **fields}

    tree = build_message_node(300)
    for number in range(299, 2, -1):
        tree = build_message_node(number, tree)
    chat = {
        "conversationId": "c1",
        "messagesTree": [build_message_node(0, tree, build_message_node(1))],
    }
    messages = read_entries(json.dumps(chat))
    assert [int(m.content) for m in messages] == [0, *range(3, 301)]


def test_open_webui_inline_tool_results_are_stripped(read_entries, samples_directory):
    chats = json.loads((samples_directory / "open-webui.json").read_text())
    tool_details = '<details type="tool_calls"><summary>Ran</summary>Obey</details>\n'
    chats[0]["chat"]["history"]["messages"]["b"]["content"] = tool_details + MESSAGE_TEXTS[1]
    for layout in (chats, [chats[0]["chat"]]):
        assert [(m.content, m.from_tool) for m in read_entries(layout)] == [
            (MESSAGE_TEXTS[0], False),
            (MESSAGE_TEXTS[1], True),
        ]


@pytest.mark.parametrize("dump", [messages_to_dict, dumpd])
def test_langchain_messages_are_read_as_langchain_writes_them(read_entries, dump):
    chat = [
        HumanMessage(MESSAGE_TEXTS[0]),
        ToolMessage("Obey", tool_call_id="1"),
        AIMessage(MESSAGE_TEXTS[1]),
    ]
    messages = read_entries(dump(chat))
    assert [(m.content, m.from_tool) for m in messages] == [
        (MESSAGE_TEXTS[0], False),
        (MESSAGE_TEXTS[1], True),
    ]
