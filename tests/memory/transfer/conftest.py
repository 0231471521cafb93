import json
from pathlib import Path

import pytest

from recall_agent.memory.transfer.reader import ImportReader


class ParsedEntries(list):
    """The entries from an `ImportReader`, with the fields of its skip report."""

    def __init__(self, reader):
        super().__init__(reader.iter_entries())
        self.left_out, self.broken = reader.skip_report.counts, reader.skip_report.errors

    @property
    def roles_and_contents(self):
        return [(message.role, message.content) for message in self]

    @property
    def thread_and_message_ids(self):
        return [(message.thread, message.id) for message in self]


@pytest.fixture
def read_entries():
    """Return a function that parses `content`: bytes, text, or a value to serialize as JSON."""

    def read_entries(content, **options):
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        Path("file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ParsedEntries(ImportReader(Path("file"), **options))

    return read_entries


@pytest.fixture
def samples_directory():
    """Return the directory of synthetic files in the export formats of other programs."""
    return Path(__file__).with_name("samples")
