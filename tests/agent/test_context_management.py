"""Long tool loops and attachments within the prompt budget."""

import asyncio
import re
from base64 import b64encode
from io import BytesIO
from itertools import pairwise

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from pypdf import PdfWriter

from recall_agent import Message
from recall_agent.conversation.attachments import IMAGE_TOKENS, PDF_PAGE_TOKENS, format_attachments
from recall_agent.conversation.prompt_budget import count_message_tokens
from recall_agent.errors import InputError
from recall_agent.models.factory import get_prompt_budget
from recall_agent.settings import Settings
from recall_agent.testing import ScriptedModel, call, calls, notes, picks
from recall_agent.text.token_count import count_tokens, split_text


def build_report(number, size):
    return f"Report {number} begins.\n" + "Some figures follow\n" * (size // 20) + f"End {number}."


@tool
def read_report(number: int, size: int = 10_000) -> str:
    """Read a report."""
    return build_report(number, size)


def build_pdf_block(page_count):
    writer, file = PdfWriter(), BytesIO()
    for _ in range(page_count):
        writer.add_blank_page(100, 100)
    writer.add_attachment("padding", bytes(90_000))
    writer.write(file)
    data = b64encode(file.getvalue()).decode()
    return {"type": "file", "base64": data, "mime_type": "application/pdf", "filename": "lease.pdf"}


def list_results(prompt):
    return [message.text for message in prompt if message.type == "tool"]


def call_from_marker(result_index):
    """Return an answer that follows the marker of a result, as a model would."""

    def answer(prompt):
        marker = list_results(prompt)[result_index]
        id, page = re.search(r'tool_call_id="(.*)"(?:, page=(\d+))?', marker).groups()
        return calls(call("read_tool_result", tool_call_id=id, page=page or ""))

    return answer


@pytest.fixture
def agent(build_agent, model):
    model.always("notes", notes())
    return build_agent(read_report)


@pytest.mark.parametrize(
    ("window", "fields", "expected"),
    [
        (None, {}, 24_000),
        (9_000, {}, 6_000),
        (1_000_000, {}, 200_000),
        (1_000_000, {"prompt_tokens": 24_000}, 24_000),
    ],
)
def test_the_default_budget_follows_the_models_profile(window, fields, expected):
    model = ScriptedModel(profile=window and {"max_input_tokens": window})
    assert get_prompt_budget(model, Settings(**fields)) == expected


async def test_a_long_loop_masks_the_oldest_results_in_batches_and_reads_one_back(agent, model):
    model.will("reply", *(calls(call("read_report", number=n)) for n in range(30)))
    model.will("reply", call_from_marker(0), "Done.")

    state = await agent.send("Read all reports")

    prompts = model.prompts["reply"]
    assert state["messages"][-1].text == "Done."
    assert max(map(count_message_tokens, prompts)) <= 24_000
    for number, prompt in enumerate(prompts[1:31]):
        results = list_results(prompt)
        masked_count = sum(text.startswith("[Masked") for text in results)
        expected = [build_report(n, 10_000) for n in range(masked_count, number + 1)]
        assert expected and results[masked_count:] == expected
    assert list_results(prompts[-1])[-1] == build_report(0, 10_000)
    texts = [[message.text for message in prompt] for prompt in prompts]
    assert sum(after[: len(before)] != before for before, after in pairwise(texts)) <= 6


@pytest.mark.settings(prompt_tokens=4_000)
async def test_a_result_that_alone_is_too_large_is_read_in_pages(agent, model):
    expected = build_report(1, 20_000)
    page_count = len(split_text(expected, 1_000))
    model.will("reply", calls(call("read_report", number=1, size=20_000)))
    model.will("reply", *[call_from_marker(-1)] * (page_count - 1), "Done.")

    await agent.send("Read the report")

    pages = [list_results(prompt)[-1] for prompt in model.prompts["reply"][1:]]
    assert "".join(re.sub(r"\n\[Page .*", "", page) for page in pages) == expected
    assert max(map(count_message_tokens, model.prompts["reply"])) <= 4_000


@pytest.mark.settings(prompt_tokens=4_000)
async def test_parallel_results_fit_and_reused_call_ids_stay_distinct(agent, model):
    model.will("reply", calls(call("read_report", number=0) | {"id": "0"}))
    model.will(
        "reply", calls(*(call("read_report", number=n) | {"id": str(n - 1)} for n in range(1, 7)))
    )
    model.will("reply", call_from_marker(1), "Done.")

    await agent.send("Read the reports")

    assert list_results(model.prompts["reply"][-1])[-1].startswith("Report 1 begins")
    assert max(map(count_message_tokens, model.prompts["reply"])) <= 4_000


async def test_an_unknown_id_or_page_is_an_error_result(agent, model):
    read = call("read_report", number=1)
    unknown_id = call("read_tool_result", tool_call_id="none")
    unknown_page = call("read_tool_result", tool_call_id=read["id"], page=0)
    model.will("reply", calls(read), calls(unknown_id, unknown_page), "Done.")

    await agent.send("Read the report")

    assert "No tool result" in model.last_prompt() and "from 1 to 1; got 0" in model.last_prompt()


async def test_a_deleted_result_is_neither_readable_nor_kept_in_a_copy(agent, model):
    read = call("read_report", number=7, size=0)

    def read_back():
        return call("read_tool_result", tool_call_id=read["id"])

    model.will("reply", calls(read), "Fine.", calls(read_back()), "Yes.")
    await agent.send("Open my diagnosis")
    await agent.send("Look again")
    model.will("reply", calls(call("forget", what="diagnosis")), calls(read_back()), "Done.")
    model.will("forget", picks("Open my diagnosis"))

    state = await agent.send("Forget the diagnosis")

    assert "Report 7" not in model.last_prompt() + str(state)


async def test_a_large_result_survives_two_follow_up_questions(agent, model):
    model.will("reply", calls(call("read_report", number=1, size=17_000)), "Read.", "One.", "Two.")

    for text in ("Read the report", "How does it begin?", "And how does it end?"):
        await agent.send(text)

    assert list_results(model.prompts["reply"][-1]) == [build_report(1, 17_000)]


@pytest.mark.parametrize("page_count", [2, 40])
async def test_a_pdf_leaves_the_conversation_in_the_prompt(agent, model, user, page_count):
    pdf = build_pdf_block(page_count)
    model.always("reply", "Fine.")

    await agent.send("I rent a flat in Porto")
    await agent.send([{"type": "text", "text": "Here it is."}, pdf])
    await agent.send("When does it end?")

    assert count_message_tokens([HumanMessage([pdf])]) // PDF_PAGE_TOKENS == page_count
    for prompt in model.prompts["reply"][1:]:
        assert prompt[1].text == "I rent a flat in Porto" and pdf in prompt[3].content
    assert "[Attachment: lease.pdf (application/pdf)]" in (await user.recall("lease.pdf")).text


@pytest.mark.parametrize(
    ("block", "label", "token_count"),
    [
        (
            {
                "type": "file",
                "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,QUJD"},
            },
            "a.pdf (application/pdf)",
            PDF_PAGE_TOKENS,
        ),
        (
            {
                "type": "document",
                "title": "a\nb",
                "source": {"type": "url", "url": "https://example.org/a"},
            },
            "a b (file)",
            PDF_PAGE_TOKENS,
        ),
        (
            {
                "type": "image",
                "data": "A" * 99_996,
                "mimeType": "image/png",
                "metadata": {"name": "a.png"},
            },
            "a.png (image/png)",
            IMAGE_TOKENS,
        ),
        ({"type": "audio", "base64": "A" * 100_000, "mime_type": "audio/mp3"}, "(audio/mp3)", 150),
    ],
)
def test_an_attachment_is_described_and_counted_in_each_format(block, label, token_count):
    message = HumanMessage([block])

    assert format_attachments(message) == [f"[Attachment: {label}]"]
    assert 0 <= count_message_tokens([message]) - token_count < 10


@pytest.mark.parametrize("text", ["word " * 999, "語" * 999, "a\n" * 999, "😀a" * 999])
def test_split_text_loses_nothing_and_respects_the_limit(text):
    parts = split_text(text, 100)
    assert "".join(parts) == text and max(map(count_tokens, parts)) <= 100


@pytest.mark.settings(max_steps=20)
async def test_max_steps_above_the_limit_is_refused(agent):
    with pytest.raises(InputError, match=r"at most 20 .*got 30"):
        await agent.send("Work", max_steps=30)


@pytest.mark.settings(tool_timeout=0.05)
async def test_a_tool_that_hangs_becomes_an_error_result(build_agent, model, user):
    @tool
    async def hang() -> str:
        """Never return."""
        await asyncio.Event().wait()

    model.will("reply", calls(call("hang")), "It timed out.")
    model.will("notes", notes())

    await build_agent(hang).send("Try it")

    [episode] = await user.episodes(success=False)
    assert "Timed out after 0.05 s" in episode.steps[0].error


async def test_two_tools_with_one_name_are_rejected(build_agent):
    with pytest.raises(InputError, match="search_memory"):
        await build_agent(read_report.model_copy(update={"name": "search_memory"})).send("Hello")


async def test_think_tags_are_not_part_of_a_reply(agent, model, user):
    model.will("reply", "<think>Perhaps\nsay hi.</think>\n\nHi.")
    texts = ("<think>Hmm.</think>Use the <think> tag.", "<think>Truncated")
    await user.add_messages([Message(role="assistant", content=text) for text in texts])

    state = await agent.send("<think>Mine</think>")

    stored = {message.text for message in (await user.page("message")).records}
    assert state["messages"][-1].text == "Hi."
    assert stored == {"<think>Mine</think>", "Hi.", "Use the <think> tag."}
