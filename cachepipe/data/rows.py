"""A checked row, and where it came from."""

from dataclasses import dataclass

from cachepipe.data.content import Content


@dataclass(frozen=True)
class Row:
    source: str  # the source's name for display
    line: int  # from 1, as an editor counts; the row's number in a format without lines
    fields: tuple[str, ...]  # all that the row had, for messages to the user
    content: Content
    file: str = ""  # within a source of several files

    @property
    def place(self) -> str:
        return f"{self.source}/{self.file}:{self.line}" if self.file else f"{self.source}:{self.line}"
