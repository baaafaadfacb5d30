"""The error for a source file that cannot be read, and helpers to word it."""


class Refusal(Exception):
    """The reason why a file cannot be read. `read_file` turns it into a DataError with the file's name and `line`."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def shown(value: str) -> str:
    """Quote a value for a message, shortened and on one line."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def setting(**options: object) -> str:
    """Spell out the `read_options` argument that a message recommends."""
    return f"read_options={options}"
