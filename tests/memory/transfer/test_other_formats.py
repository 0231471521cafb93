import json
from pathlib import Path

import pytest

from recall_agent.errors import InputError
from recall_agent.memory.transfer.input_models import SkipReason
from recall_agent.memory.transfer.reader import ImportReader


@pytest.fixture
def load_sample(samples_directory):
    return lambda name: json.loads((samples_directory / name).read_text())


def test_langgraph_threads_and_states_keep_their_thread_id(read_entries, load_sample):
    [thread] = load_sample("langgraph-threads.json")
    id, values = thread["thread_id"], thread["values"]
    state = {"values": values, "next": [], "checkpoint": {"thread_id": id}}
    snapshot = {"values": values, "config": {"configurable": {"thread_id": id}}}
    unused_thread = {"thread_id": "new", "values": None}
    for content in ([thread, unused_thread], thread, state, snapshot):
        assert read_entries(content).thread_and_message_ids == [(id, "h1"), (id, "a1")]


def test_langgraph_threads_of_several_users_are_not_mixed(read_entries, load_sample):
    [thread] = load_sample("langgraph-threads.json")
    threads = [thread | {"thread_id": user, "metadata": {"owner": user}} for user in ("a", "b")]
    with pytest.raises(InputError, match="2 users"):
        read_entries(threads)
    assert {message.thread for message in read_entries(threads, source_user="b")} == {"b"}


@pytest.mark.parametrize("key", ["private", "incognito", "forgotten"])
def test_turn_that_the_agent_kept_out_of_memory_is_not_imported(read_entries, key):
    messages = [
        {
            "type": "human",
            "content": "Summary",
            "additional_kwargs": {"lc_source": "summarization"},
        },
        {"type": "human", "content": "A secret", "response_metadata": {"memory": {key: True}}},
        {"type": "ai", "content": "A secret?"},
        {"type": "human", "content": "I row."},
        {"type": "ai", "content": "Noted."},
    ]
    entries = read_entries({"thread_id": "t", "values": {"messages": messages}})
    assert entries.roles_and_contents == [("user", "I row."), ("assistant", "Noted.")]
    assert entries.left_out == {SkipReason.SYSTEM: 1, SkipReason.EXCLUDED_TURN: 2}


async def test_unpacked_export_is_read_like_its_archive(user, samples_directory):
    result = await user.import_file(samples_directory / "chatgpt-unpacked")
    assert (result.added, result.left_out) == (2, {SkipReason.OTHER_FILE: 1})
    stored = {(passage.text, passage.from_tool) for passage in (await user.page("message")).records}
    assert stored == {("I keep bees.", False), ("Smoke calms them.", True)}


def test_chatgpt_messages_with_no_links_are_ordered_by_time(read_entries, load_sample):
    [chat] = load_sample("chatgpt-unlinked.json")
    chat["mapping"] = dict(reversed(chat["mapping"].items()))
    entries = read_entries(chat)
    assert [message.content for message in entries] == ["I row.", "Sweep or scull?", "Scull."]
    assert entries.left_out == {}

    chat["mapping"]["n2"]["parent"] = "n1"
    with pytest.raises(InputError, match="`parent` link is missing"):
        read_entries(chat)
    chat["mapping"]["n2"]["children"] = ["n3"]
    assert len(read_entries(chat)) == 3


def test_claude_archive_has_messages_and_memories(samples_directory):
    message, note = ImportReader(samples_directory / "claude-with-memories.zip").iter_entries()
    assert (message.content, note.text) == ("I row.", "Keeps bees.")


def test_mem0_memory_of_the_assistant_is_not_a_fact(read_entries, load_sample):
    entries = read_entries(load_sample("mem0-from-assistant.json"))
    assert (entries, entries.left_out) == ([], {SkipReason.ASSISTANT_MEMORY: 1})


def test_sharegpt_reply_after_a_tool_is_untrusted(read_entries, load_sample):
    entries = read_entries(load_sample("sharegpt-tools.json"))
    assert [(m.role, m.from_tool) for m in entries] == [("user", False), ("assistant", True)]


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("plan.xlsx", b"PK\3\4", "Excel"),
        ("plan.doc", b"\xd0\xcf", "Word 97"),
        ("threads.db", b"SQLite format 3\0", "SQLite"),
        ("export.json.gz", b"\x1f\x8b\b", "gzip"),
        ("a.json", b'[{"header": "Gemini Apps", "title": "Hi", "products": []}]', "Gemini"),
        ("a.json", b'[{"type": "message", "user": "U1", "ts": "1.2", "text": "Hi"}]', "Slack"),
    ],
)
async def test_unsupported_format_is_refused_by_name(user, name, content, format_name):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{format_name}.* is not supported"):
        await user.import_file(name)
