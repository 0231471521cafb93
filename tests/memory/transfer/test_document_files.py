import shutil
from pathlib import Path

import pytest

from recall_agent.client.deletion import erase_memory
from recall_agent.errors import ErasedError, InputError
from recall_agent.memory.transfer import document_formats
from recall_agent.memory.transfer.input_models import SkipReason
from tests.helpers import dump_memory

POLICY = "# Travel\n\n## Cafés\n\nUp to 20 € a day – “no alcohol”.\n"


def write_file(name, content=POLICY):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


async def list_document_names(user):
    return [document.name for document in await user.documents()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "windows-1252"])
async def test_document_is_identical_in_any_encoding(user, encoding):
    await user.add_document("policy.md", POLICY)
    write_file("policy.md", POLICY.replace("\n", "\r\n").encode(encoding))
    result = await user.import_file("policy.md", encoding="windows-1252")
    assert (result.added, result.skipped) == (0, 1)


async def test_directory_import_adds_documents_and_counts_skipped_files(user):
    for name in (
        "book/README.md",
        "book/more/README.TXT",
        "book/.git/x.md",
        "book/a.png",
        "own.md",
    ):
        write_file(name)
    write_file("book/empty.md", "\n")
    Path("book/link.md").symlink_to(Path("own.md").resolve())
    result = await user.import_file("book")
    assert await list_document_names(user) == ["book/README.md", "book/more/README.TXT"]
    assert result.left_out == {
        SkipReason.HIDDEN_FILE: 2,
        SkipReason.OTHER_FILE: 1,
        SkipReason.EMPTY: 1,
    }


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        (POLICY.encode("windows-1252"), "book/b.md, line 3: .* --encoding windows-1252"),
        ("Hello\0\0", "book/b.md is not text"),
        ("x" * 101, "book/b.md is over the limit of 100"),
    ],
)
async def test_one_invalid_file_rejects_its_directory_unless_skipped(
    user, monkeypatch, content, error_pattern
):
    monkeypatch.setattr(document_formats, "MAX_DOCUMENT_LENGTH", 100)
    write_file("book/a.md")
    write_file("book/b.md", content)
    with pytest.raises(InputError, match=error_pattern):
        await user.import_file("book")
    assert await list_document_names(user) == []
    assert len((await user.import_file("book", skip_broken=True)).broken) == 1
    assert await list_document_names(user) == ["book/a.md"]


async def test_a_chat_log_saved_as_text_is_still_a_chat_log(user):
    write_file("chat.txt", '[\n{"role": "user", "content": "I keep bees"}]'.encode("utf-16"))
    write_file("diary.txt", "[Monday] Fed the bees")
    assert [(await user.import_file(f)).unit for f in ("chat.txt", "diary.txt")] == [
        "record",
        "document",
    ]


async def test_erasing_stops_an_import_of_documents(memory, user):
    def erase_on_progress(stage, done, total):
        if stage == "Importing":
            erase_memory(user.repository, memory)

    write_file("book/a.md")
    write_file("book/b.md")
    with pytest.raises(ErasedError, match="import was stopped"):
        await user.import_file("book", on_progress=erase_on_progress)
    assert await memory.users() == []


async def test_samples_are_recalled_with_their_structure(user, samples_directory):
    shutil.copytree(samples_directory / "documents", "book")
    write_file("book/plan.rtf")
    result = await user.import_file("book")
    assert (result.added, result.left_out) == (8, {"RTF files, which are not supported": 1})
    table = (await user.recall("Tell me about Part-217")).text
    assert "| Part-217 |" in table and "Weight in grams" in table
    assert "server:\n>   port: 80\n> client:" in (await user.recall("server port config")).text
    assert Path("book/password-prose.md").read_text().strip().lower() in await dump_memory(user)


async def test_directory_import_mirrors_its_directory_and_spares_other_documents(user):
    for name in ("book/kept", "book/edited", "book/old", "book/emptied", "book/broken", "book2/a"):
        write_file(f"{name}.md")
    for directory in ("book", "book2"):
        await user.import_file(directory)
    await user.add_document("book/manual.md", POLICY)
    Path("book/old.md").rename("book/new.md")
    for name, content in {"edited": "Fly.", "emptied": "<!-- soon -->", "broken": "a\0\0"}.items():
        write_file(f"book/{name}.md", content)

    result = await user.import_file("book", skip_broken=True)

    assert result.added_documents == ["book/new.md"]
    assert result.replaced_documents == ["book/edited.md"]
    assert result.removed_documents == ["book/emptied.md", "book/old.md"]
    assert (result.added, result.skipped) == (2, 1)
    kept = ["book/broken", "book/edited", "book/kept", "book/manual", "book/new", "book2/a"]
    assert await list_document_names(user) == [f"{name}.md" for name in kept]
    assert str(Path.cwd()).lower() not in await dump_memory(user)

    write_file("book2/a.md", "")
    assert (await user.import_file("book2")).removed_documents == ["book2/a.md"]


async def test_same_name_from_another_path_is_kept_unless_the_first_file_is_gone(user):
    for directory in "abc":
        write_file(f"{directory}/README.md", f"About {directory}.")
    results = [await user.import_file(f"{directory}/README.md") for directory in "abab"]
    assert [r.added_documents for r in results] == [["README.md"], ["b/README.md"], [], []]

    Path("a/README.md").unlink()
    assert (await user.import_file("c/README.md")).replaced_documents == ["README.md"]
    assert (await user.import_file("b")).skipped == 1
    assert await list_document_names(user) == ["README.md", "b/README.md"]


async def test_directory_is_recognized_by_an_equal_document_if_its_path_is_unknown(user):
    for name in ("book/kept.md", "book/gone.md", "book2/other.md"):
        await user.add_document(name, POLICY)
    write_file("unrelated/book/kept.md", "Other text.")
    assert (await user.import_file("unrelated/book")).removed_documents == []

    Path("unrelated/book").rename("book")
    assert (await user.import_file("book")).removed_documents == ["book/gone.md"]
    assert await list_document_names(user) == ["book/kept.md", "book2/other.md"]
