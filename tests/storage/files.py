import os
from contextlib import suppress


def read_directory_bytes(root):
    """Return the concatenated contents of all files under `root`, skipping sparse-file holes."""
    parts = []
    for path in filter(os.path.isfile, root.rglob("*")):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            end = 0
            while True:
                start = file.seek(end, os.SEEK_DATA)
                end = file.seek(start, os.SEEK_HOLE)
                parts.append(os.pread(file.fileno(), end - start, start))
    return b"".join(parts)
