from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from recall_agent.errors import InputError
from recall_agent.memory.transfer import document_formats
from recall_agent.memory.transfer.document_formats import SourceFile, convert_file
from recall_agent.memory.transfer.input_models import SkipReason

PAGES = [["Trains", "Book second class."], [], ["Keep the ticket.", "2 Hotels", "# Up to 120 EUR."]]


def build_dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def build_pdf(pages=PAGES, outline=(("Trains", 0), ("Hotels", 2)), password=None):
    writer = PdfWriter()
    font = build_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for lines in pages:
        page, stream = writer.add_blank_page(600, 800), StreamObject()
        page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F1=font))
        operators = "".join(f"({line}) Tj 0 -20 Td " for line in lines)
        stream.set_data(f"BT /F1 12 Tf 50 750 Td {operators}ET".encode())
        page.replace_contents(stream)
    for title, index in outline:
        writer.add_outline_item(title=title, page_number=index)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := BytesIO())
    return file.getvalue()


def build_docx():
    def format_paragraph(text, style="Normal"):
        return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'

    cells = [
        [f"<w:tc>{format_paragraph(c)}</w:tc>" for c in row]
        for row in (("City", "EUR"), ("Oslo", 150))
    ]
    rows = "".join(f"<w:tr>{''.join(row)}</w:tr>" for row in cells)
    deleted = "<w:p><w:del><w:r><w:delText>Old rate</w:delText></w:r></w:del></w:p>"
    body = f"{format_paragraph('Hotels', 'Heading1')}{deleted}<w:tbl>{rows}</w:tbl>"
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with ZipFile(file := BytesIO(), "w", ZIP_DEFLATED) as archive:
        xml = f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>'
        archive.writestr("word/document.xml", xml)
        archive.writestr("word/media/image1.png", bytes(10_000))
    return file.getvalue()


def convert_data(name, data):
    return convert_file(SourceFile(name, data, None), Path(name).suffix)


async def test_pdf_passage_names_its_page_and_section(user):
    Path("policy.PDF").write_bytes(build_pdf(password=""))
    assert (await user.import_file("policy.PDF")).left_out == {SkipReason.BLANK_PAGE: 1}
    assert [(p.page, p.section, p.text) for p in (await user.page("document")).records] == [
        (1, "Trains", "Trains\nBook second class."),
        (3, "Trains", "Keep the ticket."),
        (3, "Hotels", "2 Hotels\n# Up to 120 EUR."),
    ]
    assert "Hotels, page 3" in (await user.recall("How much for hotels?")).text


def test_docx_keeps_headings_and_tables_and_omits_deleted_text(monkeypatch):
    monkeypatch.setattr(document_formats, "MAX_DOCX_XML_BYTES", 5_000)
    [part] = convert_data("a.docx", build_docx())
    assert part.text == "# Hotels\n\n| City | EUR |\n| --- | --- |\n| Oslo | 150 |\n"


def test_html_keeps_what_a_browser_shows_in_its_declared_encoding():
    html = (
        '<meta charset="iso-8859-1"><style>p {}</style><script>go()</script><nav>Menu</nav>'
        "<form><h1>Cafés</h1><p>20 €<!-- 25 € --><p hidden>30 €</p><pre>a:\n  b: 1</pre></form>"
    )
    [part] = convert_data("a.html", html.encode("windows-1252"))
    assert part.text == "# Cafés\n\n20 €\n\n```\na:\n  b: 1\n```\n"


@pytest.mark.parametrize(
    ("name", "data", "limit", "error_pattern"),
    [
        ("a.pdf", build_pdf([[]], ()), None, "no text layer.* scan"),
        ("a.pdf", build_pdf(password="secret"), None, "has a password"),
        ("a.pdf", build_pdf()[:200], None, "cannot be read as PDF"),
        ("a.pdf", build_pdf(), "MAX_PDF_PAGES", "3 pages.* limit of 2"),
        ("a.pdf", build_pdf(), "MAX_PDF_CONTENT_BYTES", "unpacks to more than"),
        ("a.pdf", build_pdf(), "MAX_DOCUMENT_LENGTH", "limit of 2 characters"),
        ("a.docx", build_docx(), "MAX_DOCX_XML_BYTES", "unpacks to .* limit of 2"),
        ("a.docx", b"\xd0\xcf\x11\xe0", None, "has a password"),
        ("a.docx", b"Text", None, "cannot be read as DOCX"),
        ("a.html", b"<p>Text", "MAX_FILE_BYTES", "limit of 2 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_refused_with_the_cause(monkeypatch, name, data, limit, error_pattern):
    if limit:
        monkeypatch.setattr(document_formats, limit, 2)
    with pytest.raises(InputError, match=f"{name} .*{error_pattern}"):
        convert_data(name, data)
