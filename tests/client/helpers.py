import inspect

INTERNAL_SECTION_COMMENT = "# Internal to this package."
INTERNAL_METHODS = {"with_start_time"}


def list_public_methods(cls):
    """Return the methods that `cls` and its bases define before their internal sections."""
    sources = (inspect.getsource(base) for base in cls.__mro__[:-1])
    public_source = "".join(source.partition(INTERNAL_SECTION_COMMENT)[0] for source in sources)
    return [
        name
        for name, _ in inspect.getmembers(cls, inspect.isroutine)
        if not name.startswith("_")
        and name not in INTERNAL_METHODS
        and (f"def {name}(" in public_source or f"def {name}[" in public_source)
    ]
