"""What the user has said about how a file is written. Whatever is None is found from the file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    format: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    earlier_marks: tuple[str, ...] = ()  # The decimal marks of the file that the model was trained on.
