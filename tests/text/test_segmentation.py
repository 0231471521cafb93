from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recall_agent.text.chunking import group_segments, join_segments
from recall_agent.text.segmentation import DocumentPart, segment_part

SAMPLES = Path(__file__).parents[1] / "memory/transfer/samples/documents"


def split_document(text, syntax="markdown"):
    groups = group_segments(segment_part(DocumentPart(text, syntax)))
    return [(group[0].section, join_segments(group)) for group in groups]


def split_sample(name):
    return split_document((SAMPLES / name).read_text(), "mdx" if "mdx" in name else "markdown")


def test_each_passage_of_a_table_has_its_header():
    passages = [text for _, text in split_sample("long-table.md")]
    assert all("| Part | Weight in grams | Lead time in days |\n" in text for text in passages)
    rows = [line for text in passages for line in text.splitlines() if "Part-" in line]
    assert rows == (SAMPLES / "long-table.md").read_text().splitlines()[4:]


def test_long_table_row_is_kept_whole_without_its_padding():
    row = f"| a | {'Some words. ' * 60}|"
    [(_, text)] = split_document(f"| A    | B |\n|--------|---|\n{row.replace('a ', 'a    ')}")
    assert text == f"| A | B |\n|---|---|\n{row}"


def test_setext_headings_are_sections():
    passages = split_sample("setext-headings.md")
    assert [section for section, text in passages if "5 years" in text] == ["Kettles"]
    assert [section for section, text in passages if "1 year" in text] == ["Toasters"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "front-matter.md",
            [("Pay", "title: Payroll\n## Pay\n\nSalaries are paid on the 25th.")],
        ),
        ("html-comment.md", [("Prices", "# Prices\n\nA visit costs 40 EUR.\n\nDelivery is free.")]),
        (
            "guide.mdx",
            [
                (
                    "Kettles",
                    "title: Returns\n## Kettles\n\n<Note>Return a kettle within 45 days.</Note>",
                )
            ],
        ),
    ],
)
def test_markup_that_is_not_rendered_is_omitted(name, expected):
    assert split_sample(name) == expected


def test_heading_in_a_nested_fence_is_code():
    assert [section for section, _ in split_sample("nested-fence.md")] == ["Setup", "Setup > Stop"]


@pytest.mark.parametrize(
    "text",
    [
        "Write `<!-- a -->` to comment.",
        "```html\n<!-- a -->\n```",
        "    <!-- indented code -->",
        "<!-- never closed\n\nText.",
        "An arrow <!-- here.\n\nAnother --> there.",
        "---\nA rule, not front matter.\n\n---",
        "| Only | a header |\n|---|---|",
        "[manual]: https://example.org",
    ],
)
def test_text_that_only_resembles_hidden_markup_is_kept(text):
    assert split_document(text) == [("", text)]


@pytest.mark.parametrize(
    ("text", "syntax"),
    [
        ("Kept <!-- secret --> text.", "markdown"),
        ("<div>\n<!--\n\n# secret\n\n-->\nKept text.", "markdown"),
        ("Kept\n\n<script>\nsecret()\n\n</script>\n\ntext.", "markdown"),
        (f"Kept ![](data:image/png;base64,{'secret' * 200}) text.", "markdown"),
        ("Kept\n\n{/*\n\n# secret\n\n*/}\n\nexport const a = 'secret'\n\ntext.", "mdx"),
    ],
)
def test_hidden_markup_is_in_no_passage_or_section(text, syntax):
    [(section, passage)] = split_document(text, syntax)
    assert not section and "secret" not in passage
    assert "Kept" in passage and passage.endswith("text.")


def test_section_has_the_rendered_text_of_a_heading():
    [(section, _)] = split_document("# **Pay** and [leave](a.md) {#pay} #\nText.")
    assert section == "Pay and leave"


LINES = ["", "", "| a | b |", "|---|---|", "```", "- item", "> quote", "    code", "word " * 99]


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*LINES, "<div>", "One. Two.", "字" * 450]), max_size=30))
def test_every_character_outside_table_headers_is_kept_in_order(lines):
    text = "\n".join(lines)
    passages = iter("".join(passage for _, passage in split_document(text)))
    assert all(character in passages for character in text if character in "wordqiOT字")
