import asyncio
import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import uuid
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pexpect
import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from recall_agent import Memory
from recall_agent.cli.chat import run_chat
from recall_agent.errors import InputError, ModelError, ModelOutputError, StorageError
from recall_agent.project import load_graph
from recall_agent.testing import call, calls, claim, notes, picks
from tests.delta_graphs import DELTA_GRAPHS_SOURCE
from tests.server.dev_server import CLI_COMMAND

pytestmark = pytest.mark.settings(model="scripted")


@pytest.fixture
def send_chat(settings, model, monkeypatch, capsys):
    monkeypatch.setattr("recall_agent.client.memory.load_model", lambda *_: model)
    model.always("notes", notes())
    handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }

    async def send_chat(message=None, *, stdin="", user="dana", thread=None, incognito=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        await run_chat(settings, user, thread=thread, message=message, incognito=incognito)
        return capsys.readouterr()

    yield send_chat
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


async def load_stored_messages(settings):
    async with Memory.open(settings=settings) as memory:
        return [record.text for record in (await memory.user("dana").page("message")).records]


async def test_fact_extracted_in_one_chat_is_retrieved_in_the_next(send_chat, model):
    model.will("reply", "Noted.", "In Porto.")
    model.will("notes", notes(claim("I live in Porto", "city", "Porto")))
    first = await send_chat("I live in Porto.")
    assert first.out == "Noted.\n"
    assert "learned" in first.err and "Porto" in first.err

    second = await send_chat("Where do I live?")
    assert "Porto" in model.last_prompt()
    assert "recalled" in second.err and "recalled nothing" not in second.err


async def test_thread_resumes_by_id_only_for_its_owner(send_chat, model):
    model.will("reply", "First answer", "Second answer", "Third answer")
    thread = (await send_chat("One")).err.split()[-1]
    await send_chat("Two", thread=thread)
    assert [m.text for m in model.prompts["reply"][-1][1:3]] == ["One", "First answer"]

    assert "no thread" in (await send_chat("Three", thread=thread, user="kim")).err
    assert "First answer" not in model.last_prompt()


async def test_tool_calls_and_their_results_are_shown_beside_the_reply(send_chat, model):
    model.will("reply", calls(call("calculate", expression="6*7")), "It is 42.")
    output = await send_chat("What is 6*7?")
    assert output.out == "It is 42.\n"
    assert '→ calculate {"expression": "6*7"}\n← 42\n' in output.err


async def test_model_output_is_not_interpreted_as_markup_or_escape_codes(send_chat, model):
    text = "[bold]a[/oops] :smile: \x1b]0;title\x07"
    model.will("reply", calls(call("calculate", expression=text)), text)
    output = await send_chat("Hello")
    assert output.out.startswith("[bold]a[/oops] :smile: ")
    assert not {"\x1b", "\x07"} & set(output.out + output.err)


async def test_invalid_reply_does_not_end_the_chat_or_lose_the_message(send_chat, model, settings):
    model.will("reply", ModelOutputError("Too long."), "Fine.")
    output = await send_chat(stdin="One\n\n  \nTwo\n")
    assert "Too long." in output.err and output.out == "Fine.\n"
    assert {"One", "Two"} <= set(await load_stored_messages(settings))


async def test_model_error_ends_the_chat_and_the_message_is_stored(send_chat, model, settings):
    model.will("reply", ModelError("No key."))
    with pytest.raises(ModelError, match="No key"):
        await send_chat(stdin="One\nTwo\n")
    assert await load_stored_messages(settings) == ["One"]


async def test_extraction_failure_is_reported_once_and_keeps_the_reply(send_chat, model):
    model.will("reply", "Hello.")
    model.will("notes", ModelError("Out of quota."))
    output = await send_chat("Hi")
    assert (output.out, output.err.count("Out of quota.")) == ("Hello.\n", 1)


async def test_incognito_chat_persists_nothing(send_chat, model, settings):
    model.will("reply", "Hello.")
    assert "memory is off" in (await send_chat("Hi", incognito=True)).err
    assert await load_stored_messages(settings) == []
    assert not list(settings.data_dir.rglob("*.sqlite"))


@pytest.mark.parametrize(("message", "thread"), [(" ", None), ("Hi", ""), ("Hi", "t" * 300)])
async def test_empty_message_or_invalid_thread_id_is_rejected(send_chat, message, thread):
    with pytest.raises(InputError):
        await send_chat(message, thread=thread)


async def test_corrupt_thread_file_is_named_in_the_error(send_chat, settings):
    path = Memory(settings).get_thread_file_path("dana")
    path.parent.mkdir(parents=True)
    path.write_text("This is no database. " * 10)
    with pytest.raises(StorageError, match=r"threads\.sqlite"):
        await send_chat("Hi")


PROJECT_SOURCE = """
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from recall_agent import MemoryMiddleware
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.client import memory


@tool
def book(place: str) -> str:
    "Book a table."
    return f"{place}: {interrupt(f'Book {place}?')!r}"


chat_model = memory.load_model()
template = agent = build_graph(tools=[*TOOLS, book])
parent = StateGraph(MessagesState).add_node("a", template).add_edge(START, "a").compile()
middleware = create_agent(
    chat_model, [book], system_prompt="Help.", middleware=[MemoryMiddleware()]
)
"""
EMPLOYER_CLAIM = claim("I work at Zorblax", "employer", "Zorblax")


@pytest.fixture(params=["template", "middleware", "parent", "deltas", "deep"])
async def project(request, send_chat, settings, tmp_path, monkeypatch):
    """Configure a graph with an interrupting tool in the working directory's langgraph.json."""
    module = f"booking_{uuid.uuid4().hex}"
    (tmp_path / f"{module}.py").write_text(PROJECT_SOURCE + DELTA_GRAPHS_SOURCE)
    config = {"graphs": {"agent": f"./{module}.py:{request.param}"}, "store": "recall_agent"}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "path", [*sys.path])
    # The middleware uses a second `Memory` instance, separate from the chat's.
    async with Memory.open(settings=settings) as second:
        monkeypatch.setattr("recall_agent.conversation.runtime.shared_memory", lambda: second)
        yield


def build_booking_calls(*restaurants):
    return calls(*(call("book", place=restaurant) for restaurant in restaurants))


@pytest.mark.parametrize("project", ["template"], indirect=True)
async def test_next_input_line_resumes_a_tool_interrupt(send_chat, project, model, settings):
    answers = {"yes": "'yes'", "true": "True", "7": "'7'", '{"a": 1}': "{'a': 1}"}
    model.will("reply", *[build_booking_calls("Rosa"), "Booked."] * len(answers))
    output = await send_chat(stdin="".join(f"A table, please\n{line}\n" for line in answers))
    assert output.out == "Book Rosa?\nBooked.\n" * len(answers)
    results = [prompt[-1].text for prompt in model.prompts["reply"][1::2]]
    assert all(f"Rosa: {v}" in result for v, result in zip(answers.values(), results, strict=True))
    assert output.err.count("→ book") == len(answers)
    stored = await load_stored_messages(settings)
    assert sorted(stored) == sorted(["A table, please", "Booked."] * len(answers))


async def test_two_interrupts_are_prompted_sequentially(send_chat, project, model):
    model.will("reply", build_booking_calls("Rosa", "Luna"), "Done.")
    output = await send_chat(stdin="Two tables\nfirst\nsecond\n")
    first, second, last = output.out.splitlines()
    assert {first, second} == {"Book Rosa?", "Book Luna?"} and last == "Done."
    assert f"{first[5:-1]}: 'first'" in model.last_prompt()
    assert f"{second[5:-1]}: 'second'" in model.last_prompt()


async def test_pending_interrupt_is_prompted_again_after_a_restart(send_chat, project, model):
    model.will(
        "reply", build_booking_calls("Rosa"), "Booked.", build_booking_calls("Luna"), "Left it."
    )
    assert (await send_chat("A table", thread="t")).out == "Book Rosa?\n"
    assert (await send_chat(stdin="yes\nAnother\n", thread="t")).out == (
        "Book Rosa?\nBooked.\nBook Luna?\n"
    )
    assert (await send_chat("no", thread="t")).out == "Left it.\n"
    assert "Luna: 'no'" in model.last_prompt()


async def test_resumed_interrupt_is_not_prompted_again_after_a_restart(send_chat, project, model):
    model.will("reply", build_booking_calls("Rosa", "Luna"), "Done.")
    first, second = (await send_chat(stdin="Two tables\nyes\n", thread="t")).out.splitlines()
    assert first != second
    assert (await send_chat(stdin="no\n", thread="t")).out == f"{second}\nDone.\n"


def read_thread_files(settings):
    """Return the lowercased bytes of the thread database and its write-ahead log."""
    directory = Memory(settings).get_thread_file_path("dana").parent
    return b"".join(file.read_bytes() for file in directory.iterdir()).lower()


async def forget_records(settings, about="Zorblax"):
    async with Memory.open(settings=settings) as memory:
        assert (await memory.user("dana").forget(about=about)).records


async def send_employer_message(send_chat, model, thread="told"):
    model.will("reply", "Zorblax, nice!")
    model.will("notes", notes(EMPLOYER_CLAIM))
    await send_chat("I work at Zorblax", thread=thread)


async def test_forget_purges_source_and_retrieving_threads(send_chat, project, model, settings):
    await send_employer_message(send_chat, model)
    model.will("reply", "Sweet.", calls(call("search_memory", query="Zorblax")), "Found.", "Hi.")
    await send_chat("I keep bees", thread="told")
    await send_chat(stdin="Look up my job\nHello\n", thread="saw")
    assert b"zorblax" in read_thread_files(settings)

    await forget_records(settings)

    assert b"zorblax" not in read_thread_files(settings)
    for thread, expected in (("told", "I keep bees"), ("saw", "Look up my job")):
        model.will("reply", "Yes.")
        await send_chat("Still there?", thread=thread)
        assert expected in [message.text for message in model.prompts["reply"][-1]]


async def test_forget_tool_purges_the_request_and_its_reply(send_chat, project, model, settings):
    await send_employer_message(send_chat, model)
    model.will("reply", calls(call("forget", what="Zorblax")), "No more Zorblax.")
    model.will("forget", picks("| Zorblax"))
    await send_chat("Forget Zorblax", thread="asking")
    assert b"zorblax" not in read_thread_files(settings)


async def test_paused_turn_is_resumable_after_a_purge(send_chat, project, model, settings):
    await send_employer_message(send_chat, model)
    tool_calls = calls(call("search_memory", query="job"), call("book", place="Rosa"))
    model.will("reply", tool_calls, "Booked.")
    await send_chat("A table", thread="told")

    await forget_records(settings)

    assert b"zorblax" not in read_thread_files(settings)
    assert (await send_chat(stdin="yes\n", thread="told")).out == "Book Rosa?\nBooked.\n"


async def test_purging_a_paused_turn_removes_its_interrupt(send_chat, project, model, settings):
    model.will("reply", build_booking_calls("Zorblax"), "Hello.")
    await send_chat("A table at Zorblax", thread="t")

    await forget_records(settings)

    assert b"zorblax" not in read_thread_files(settings)
    assert (await send_chat(stdin="Hi\n", thread="t")).out == "Hello.\n"


def count_checkpoints(settings, thread):
    with SqliteSaver.from_conn_string(str(Memory(settings).get_thread_file_path("dana"))) as saver:
        return len([*saver.list({"configurable": {"thread_id": thread}})])


async def test_two_chats_on_one_thread_lose_no_message_during_a_forget(send_chat, model, settings):
    await send_employer_message(send_chat, model)
    loop, is_waiting, second_chats = asyncio.get_running_loop(), threading.Event(), []

    def start_second_chat(prompt):
        second = run_chat(settings, "dana", thread="told", message="Two", incognito=False)
        second_chats.append(asyncio.run_coroutine_threadsafe(second, loop))
        second_chats[0].add_done_callback(lambda _: is_waiting.set())
        assert is_waiting.wait(60)
        asyncio.run_coroutine_threadsafe(forget_records(settings), loop).result()
        return "Fine."

    model.will("reply", "Sweet.", start_second_chat, "Good.")
    await send_chat("I keep bees", thread="told")
    with patch(
        "recall_agent.cli.chat._print_status", lambda text: "Waiting" in text and is_waiting.set()
    ):
        await send_chat("One", thread="told")
        await asyncio.wrap_future(second_chats[0])

    messages = load_thread_state(settings, "told")["messages"]
    assert [message.text for message in messages[::2]] == [
        "[forgotten]",
        "I keep bees",
        "One",
        "Two",
    ]


def load_thread_state(settings, thread):
    with SqliteSaver.from_conn_string(str(Memory(settings).get_thread_file_path("dana"))) as saver:
        graph = load_graph().copy({"checkpointer": saver})
        return graph.get_state({"configurable": {"thread_id": thread}}).values


@pytest.mark.parametrize("project", ["template", "deltas", "deep"], indirect=True)
async def test_purge_keeps_the_other_messages_and_delta_channels(
    send_chat, project, model, settings
):
    model.always("reply", "Fine.")
    await send_chat(stdin="Good morning\nGood night\n", thread="unrelated")
    unrelated_state = load_thread_state(settings, "unrelated")
    checkpoint_count = count_checkpoints(settings, "unrelated")
    # These lengths end before, at and after a snapshot of each channel.
    requests_by_thread = {f"told {n}": [f"Request {i}" for i in range(n)] for n in (1, 2, 4)}
    for thread, requests in requests_by_thread.items():
        model.will("notes", notes(EMPLOYER_CLAIM))
        await send_chat(stdin="\n".join(["I work at Zorblax", *requests]), thread=thread)

    await forget_records(settings)
    assert b"zorblax" not in read_thread_files(settings)
    for thread in requests_by_thread:
        await send_chat("Still there?", thread=thread)
    await send_chat(stdin="")  # Purges the file again.

    for thread, requests in requests_by_thread.items():
        state = load_thread_state(settings, thread)
        assert [m.text for m in state["messages"][::2]] == [
            "[forgotten]",
            *requests,
            "Still there?",
        ]
        if "files" in state:
            assert state["files"] == [f"file {index}" for index in range(len(requests) + 2)]
    assert count_checkpoints(settings, "unrelated") == checkpoint_count
    for key in ("messages", "files"):
        assert load_thread_state(settings, "unrelated").get(key) == unrelated_state.get(key)


@pytest.mark.settings(model="scripted", history_turns=1, history_tokens=20)
async def test_summary_is_purged_once_and_only_if_it_may_contain_the_term(
    send_chat, model, settings
):
    model.always("reply", "A reply that is long enough to need a summary before long.")
    model.always("summary", "About bees.")
    await send_chat(stdin="I keep bees\nMany bees\n", thread="before")
    model.always("summary", "About Zorblax.")
    await send_employer_message(send_chat, model)
    await send_chat("And?", thread="told")

    await forget_records(settings)

    assert b"zorblax" not in read_thread_files(settings) and b"about bees." in read_thread_files(
        settings
    )
    model.always("summary", "About wasps.")
    await send_chat("And wasps", thread="told")
    await send_chat(stdin="")
    assert b"about wasps." in read_thread_files(settings)


@pytest.mark.settings(model="scripted", qdrant_url=None)
@pytest.mark.parametrize("project", ["template", "deep"], indirect=True)
async def test_forget_command_purges_the_thread_file_of_an_open_chat(
    send_chat, project, model, settings
):
    def reply(prompt):
        variables = os.environ | {"RECALL_DATA_DIR": str(settings.data_dir)}
        command = [*CLI_COMMAND, "forget", "Zorblax", "--user", "dana", "--yes"]
        subprocess.run(command, env=variables, check=True)
        # Reading the file from this process would release the chat's locks on it.
        directory = Memory(settings).get_thread_file_path("dana").parent
        grep_exit_codes.append(subprocess.run(["grep", "-ril", "zorblax", directory]).returncode)
        return "Still at Zorblax?"

    grep_exit_codes = []
    await send_employer_message(send_chat, model)
    model.will("reply", "Sweet.", reply)
    await send_chat(stdin="I keep bees\nHow am I doing?\n", thread="told")

    assert grep_exit_codes == [1]
    assert "Zorblax" not in str(await load_stored_messages(settings))
    assert b"zorblax" not in read_thread_files(settings) and b"i keep bees" in read_thread_files(
        settings
    )


async def test_interrupted_purge_rolls_back_and_the_next_chat_completes_it(
    send_chat, model, settings, monkeypatch
):
    def dump_database():
        with sqlite3.connect(Memory(settings).get_thread_file_path("dana")) as database:
            return list(database.iterdump())

    def raise_io_error(*args, **kwargs):
        raise sqlite3.OperationalError("disk I/O error")

    await send_employer_message(send_chat, model)
    model.will("reply", "Sweet.")
    await send_chat("I keep bees", thread="told")
    before = dump_database()
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="has forgotten it"):
        patch.setattr("recall_agent.threads.sqlite_store._purge_writes", raise_io_error)
        await forget_records(settings)
    assert dump_database() == before

    await send_chat(stdin="")
    assert b"zorblax" not in read_thread_files(settings) and b"i keep bees" in read_thread_files(
        settings
    )


class StalledStreamHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        event = {"choices": [{"delta": {"role": "assistant", "content": "Half a rep"}}]}
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.rfile.read()


@pytest.mark.settings(model="scripted", qdrant_url=None)
@pytest.mark.parametrize(
    "send_signal", [pexpect.spawn.sendintr, lambda tty: tty.kill(signal.SIGHUP)]
)
async def test_sigint_or_sighup_during_a_reply_keeps_the_message(
    send_chat, model, settings, send_signal
):
    with ThreadingHTTPServer(("127.0.0.1", 0), StalledStreamHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        variables = {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "RECALL_DATA_DIR": str(settings.data_dir),
        }
        python, *program = *CLI_COMMAND, "chat", "--user", "dana"
        # The child would inherit an ignored SIGHUP, as under `nohup`.
        reset_signal = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        options = {"env": os.environ | variables, "timeout": 120, "preexec_fn": reset_signal}
        with pexpect.spawn(python, program, **options) as tty:
            tty.expect("> ")
            tty.sendline("I keep bees.")
            tty.expect("Half a rep")
            send_signal(tty)
            final_output = tty.read().decode()
        server.shutdown()

    assert tty.exitstatus == 130
    assert "Traceback" not in final_output
    assert await load_stored_messages(settings) == ["I keep bees."]
    model.will("reply", "Bees.")
    await send_chat("As I was saying", thread=final_output.partition("--thread ")[2][:8])
    assert model.prompts["reply"][-1][1].text == "I keep bees."
