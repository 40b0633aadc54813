"""Reads prompts from CSV and TSV, as spreadsheets save them."""

import csv
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from foredraft._api.prompt_record import ANSWER_KEYS, LABEL_KEYS, SETTING_TYPES
from foredraft._types.errors import OptionError

TITLE_LINES = 50  # The header must be among this many lines.

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # A table of one column may have commas that are not quoted.
_PROMPT_COLUMNS = {"prompt", "messages"}
_KNOWN_COLUMNS = {*_PROMPT_COLUMNS, *SETTING_TYPES, *LABEL_KEYS, *ANSWER_KEYS, "system", "category"}
_WORDS = re.compile(r"[^\W\d]\w*([ -]\w+)?")
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class TableHeader:
    cells: list[str]
    separator: str

    @classmethod
    def of(cls, line: str) -> "TableHeader | None":
        """Returns None unless some separator gives the line a column of prompts."""
        line = line.removesuffix("\n")
        if len(line) > 1 << 16 or "\n" in line or not re.search("(?i)prompt|messages", line):
            return None
        for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
            [cells] = csv.reader([line], delimiter=separator)
            if _PROMPT_COLUMNS.intersection(map(_column_name, cells)):
                return cls(cells, separator)
        return None

    @property
    def is_padded(self) -> bool:
        """Whether it has spaces beside its separators, as a typed table and a sentence do."""
        return any(cell != cell.strip() for cell in self.cells)

    @property
    def looks_like_a_header(self) -> bool:
        """Whether it names the column of prompts and others, and holds nothing but names."""
        names = [name for name in map(_column_name, self.cells) if name]
        if len(names) < 2 or _PROMPT_COLUMNS.isdisjoint(names):
            return False
        is_wordlike = not self.is_padded and all(map(_WORDS.fullmatch, names))
        return is_wordlike or len(_KNOWN_COLUMNS.intersection(names)) > 1

    @property
    def names(self) -> list[str]:
        return [_column_name(cell) or f"column_{at}" for at, cell in enumerate(self.cells, 1)]


def table_rows(
    lines: Iterator[str], origin: str
) -> Iterator[tuple[int, dict[str, str] | OptionError]]:
    """Yields each row's cells by their columns' names, with the number of its first line."""
    if not (found := _find_header(lines, origin)):
        return
    header_line, header, rest = found
    names = header.names
    if repeated := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"{origin}, line {header_line}: two columns are named {repeated[0]}")
    for number, cells in _split(rest, header, header_line, origin):
        as_header = TableHeader(cells, header.separator)
        if not any(map(str.strip, cells)) or as_header.names == names:  # Joined files repeat it.
            continue
        if len(cells) == 1:  # If the header was really a title, it showed no separator.
            as_header = TableHeader.of(cells[0]) or as_header
        if as_header.looks_like_a_header:
            raise OptionError(
                f"{origin}, lines {header_line} and {number} both look like a header; remove the "
                "first if it is a title, or give joined tables the same columns"
            )
        # Some programs end each row with a separator, so empty cells past the header's are allowed.
        # But if a cell begins with a space, it is more likely that a sentence's comma split it off.
        surplus = cells[len(names) :]
        if any(surplus) or (surplus and any(cell.startswith(" ") for cell in cells)):
            problem = f"the row has {len(cells)} cells, and the header {len(names)}"
            remedy = f"put a cell that holds {header.separator!r} in double quotes"
            yield number, OptionError(f"{problem}; {remedy}")
        else:
            yield number, _row(names, cells)


def _find_header(
    lines: Iterator[str], origin: str
) -> tuple[int, TableHeader, Iterator[str]] | None:
    """Returns the header with its line's number, and the lines after it. None means no text."""
    first = ""
    for number, line in enumerate(lines, 1):
        if header := TableHeader.of(line):
            return _past_titles(number, header, lines)
        first = first or line.strip()
        if first and number >= TITLE_LINES:
            break
    if not first:
        return None
    raise OptionError(
        f"{origin} has no column named prompt; it begins with {reprlib.repr(first)}. Name the "
        "column in a header, or rename the file to .txt if each whole line is a prompt"
    )


def _past_titles(
    number: int, header: TableHeader, lines: Iterator[str]
) -> tuple[int, TableHeader, Iterator[str]]:
    """The word Prompt, alone on its line, is a title if a header of several columns follows."""
    if sum(map(bool, header.cells)) > 1:
        return number, header, lines
    ahead = []
    for line in lines:
        ahead.append(line)
        if line.strip(f"{_SEPARATORS} \n"):
            later = TableHeader.of(line)
            if later and not later.is_padded and sum(map(bool, later.cells)) > 1:
                return number + len(ahead), later, lines
            break
    return number, header, chain(ahead, lines)


def _split(
    lines: Iterator[str], header: TableHeader, header_line: int, origin: str
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(_LONGEST_CELL)
    is_padded = header.is_padded
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=is_padded, strict=True)
    number = header_line + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells] if is_padded else cells
            number = header_line + reader.line_num + 1
    except csv.Error:
        raise OptionError(
            f"{origin}, line {number}: a cell that begins with a double quote must end with one, "
            "and any inside it must be doubled"
        ) from None


def _row(names: list[str], cells: list[str]) -> dict[str, str]:
    """An empty cell in a column that we read sets nothing."""
    padded = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    # A stop string may be just a line break.
    row = {
        name: cell
        for name, cell in padded.items()
        if name not in _KNOWN_COLUMNS or cell.strip() or (cell and name == "stop")
    }
    if _PROMPT_COLUMNS.isdisjoint(row):
        row["prompt"] = ""
    # A spreadsheet's unused columns have neither a name nor a value.
    return {name: cell for name, cell in row.items() if cell or not name.startswith("column_")}


def _column_name(cell: str) -> str:
    """Max Tokens is max_tokens. The name of a column that we do not read is kept as it is."""
    name = cell.strip().strip('"')
    known = re.sub(r"[\s-]+", "_", name.lower())
    return known if known in _KNOWN_COLUMNS else name
