import asyncio
import re

import pytest

from recall_agent import Message
from recall_agent.errors import InputError, NotFoundError
from recall_agent.memory.records import Document, derive_id, get_current_time
from recall_agent.text.chunking import split_passages

POLICY = "# Travel\n\n## Trains\nBook second class.\n\n## Hotels\nUp to 120 euros.\n\n# No pets\n"
LONG_DOCUMENT = "\n\n".join(f"# Rule {n}\nSomething about {n}." for n in range(70))


async def list_passages(user):
    records = [record async for record in user.export() if record.kind == "document"]
    return sorted(records, key=lambda passage: (passage.at, passage.position))


async def export_to_file(user, path):
    path.write_text("".join([f"{record.model_dump_json()}\n" async for record in user.export()]))
    return path


async def test_a_document_is_split_by_its_headings(user):
    assert await user.add_document("policy.md", "\ufeff" + POLICY.replace("\n", "\r\n")) == 3
    assert [(p.section, p.text) for p in await list_passages(user)] == [
        ("Travel > Trains", "## Trains\nBook second class."),
        ("Travel > Hotels", "## Hotels\nUp to 120 euros."),
        ("No pets", "# No pets"),
    ]
    assert [(d.name, d.passages) for d in await user.documents()] == [("policy.md", 3)]
    assert (await user.counts())["document"] == len((await user.page("document")).records) == 3


@pytest.mark.parametrize("limit", [1, 7, 70, 256])
async def test_passages_are_paginated_in_document_order(user, limit):
    await user.add_document("policy.md", POLICY)
    await user.add_document("rules.md", LONG_DOCUMENT)
    user.repository.collection.delete(
        [passage.id for passage in (await list_passages(user))[20:50]]
    )
    expected = await list_passages(user)

    pages = [await user.page("document", limit=limit)]
    while pages[-1].next:
        pages.append(await user.page("document", pages[-1].next, limit))

    assert [record for page in pages for record in page.records] == expected[3:] + expected[:3]
    assert max(len(page.records) for page in pages) <= limit


async def test_document_text_is_stored_verbatim(user):
    text = "می\u200cخواهم 5\u00a0%41\ta\n\n```python\n# no heading\nif a:\n    b()"
    await user.add_document("notes.txt", text)
    assert [(p.section, p.text, p.is_untrusted) for p in await list_passages(user)] == [
        ("", text, True)
    ]


async def test_document_secrets_are_redacted(user):
    await user.add_document("cards.md", "# Card 4111 1111 1111 1111\nPay with it.")
    [passage] = await list_passages(user)
    assert "4111" not in passage.section + passage.text


async def test_old_version_is_kept_until_new_version_is_complete(user):
    def raise_timeout(*progress):
        raise TimeoutError

    await user.add_document("policy.md", POLICY)
    assert await user.add_document("policy.md", POLICY) == 0
    with pytest.raises(InputError, match="some text"):
        await user.add_document("policy.md", " \n")
    with pytest.raises(TimeoutError):
        await user.add_document("policy.md", LONG_DOCUMENT, on_progress=raise_timeout)
    assert (await user.documents())[0].passages == 3
    await user.add_document("policy.md", LONG_DOCUMENT)
    assert [document.passages for document in await user.documents()] == [70]


async def test_concurrent_writes_leave_one_complete_version(user):
    await asyncio.gather(user.add_document("a", LONG_DOCUMENT), user.add_document("a", POLICY))
    assert [document.passages for document in await user.documents()] in ([3], [70])


async def test_export_transfers_document_without_restoring_older_version(memory, user, tmp_path):
    await user.add_document("policy.md", POLICY)
    export_path, space = await export_to_file(user, tmp_path / "export.jsonl"), memory.space("acme")
    await space.import_file(export_path)
    assert await list_passages(space) == await list_passages(user)
    await space.add_document("policy.md", "Fly.")
    await space.import_file(export_path)
    assert [passage.text for passage in await list_passages(space)] == ["Fly."]


async def test_document_can_be_deleted_by_passage_or_name_and_added_again(user, tmp_path):
    await user.add_document("policy.md", POLICY)
    export_path = await export_to_file(user, tmp_path / "export.jsonl")
    await user.forget((await list_passages(user))[0].id)
    assert (await user.forget_document("policy.md", dry_run=True)).counts == {"document": 2}
    assert (await user.forget_document("policy.md")).counts == {"document": 2}
    await user.import_file(export_path)
    with pytest.raises(NotFoundError):
        await user.forget_document("policy.md")
    assert await user.add_document("policy.md", POLICY) == 2


def build_table(numbers):
    return "| Part | Grams |\n|---|---|\n" + "".join(
        f"| Part {n} of the kit | {n} |\n" for n in numbers
    )


def build_prose(numbers):
    return " ".join(f"Part {n} of the kit is sold separately." for n in numbers)


async def list_part_numbers(user):
    text = " ".join(passage.text for passage in await list_passages(user))
    return [int(number) for number in re.findall(r"Part (\d+)", text)]


async def test_only_changed_passages_are_embedded(memory, user, monkeypatch):
    await user.add_document("rules.md", LONG_DOCUMENT)
    embedded, embed = [], memory.embedder.embed_documents
    monkeypatch.setattr(
        memory.embedder, "embed_documents", lambda texts: embedded.extend(texts) or embed(texts)
    )
    assert await user.add_document("rules.md", f"# First\nNew.\n\n{LONG_DOCUMENT}\nMore.") == 71
    assert len(embedded) == 2
    passages = await list_passages(user)
    assert [(p.position, p.is_last) for p in passages] == [(n, n == 70) for n in range(71)]


@pytest.mark.parametrize("build_text", [build_table, build_prose])
async def test_deleted_passage_stays_out_when_an_edit_moves_its_boundaries(user, build_text):
    await user.add_document("kit.md", build_text(range(3, 50)))
    for _ in range(2):
        await user.forget((await list_passages(user))[1].id)
        expected = await list_part_numbers(user)
        first = expected[0] - 1
        await user.add_document("kit.md", build_text(range(first, 50)))
        assert await list_part_numbers(user) == [first, *expected]


async def test_deleted_passage_of_format_2_stays_out(user):
    text = f"# Kit\n<!-- A draft. -->\n{build_table(range(50))}"
    fields = {"at": get_current_time(), "name": "kit.md", "section": "Kit"}
    passages = [
        Document(id=derive_id(index), position=index, text=part, **fields)
        for index, part in enumerate(split_passages(text))
    ]
    user.repository.add(passages, "added as a document")
    for passage in passages[0], passages[2]:
        await user.forget(passage.id)
    expected = await list_part_numbers(user)
    await user.add_document("kit.md", text)
    assert await list_part_numbers(user) == expected
    assert all("| Part | Grams |" in passage.text for passage in await list_passages(user))


async def test_deleted_message_spares_the_same_sentence_in_a_document(user):
    await user.add_messages([Message(role="user", content="Book second class.", thread="t")])
    await user.forget(thread="t")
    await user.add_document("policy.md", POLICY)
    assert "second class" in (await list_passages(user))[0].text
