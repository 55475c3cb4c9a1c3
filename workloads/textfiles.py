"""Reads the user's text and tables. It needs no PyTorch.

The default text is the Python Language Reference (Python Software Foundation), as Python ships it.
"""

from __future__ import annotations

import csv
import io
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

from runtime import refuse

MOST_BYTES = 256 * 2**20
_MOST_TITLE_ROWS = 10
_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
TABLES = (".csv", ".tsv")
_LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "sentiment")
_TEXT_HEADINGS = ("text", "sentence", "prompt", "review", "content", "question")

Rows = list[tuple[int, list[str]]]  # Each has its line's number, and its cells.


def has_tables(path: Path) -> bool:
    return bool(_files(path, TABLES))


def text(path: Path | None) -> str:
    """All the text of a file or a folder. Of a table, that is its column of text."""
    if path and has_tables(path) and not _files(path, (".txt",)):
        return "\n".join(labelled_texts(path, needs_labels=False)[0])
    if path:
        return "\n".join(read(path, (".txt",)).values())
    # Some topics are parts of others, and a repeated paragraph would be both learnt and held out.
    paragraphs = (" ".join(each.split()) for _, topic in sorted(topics.items()) for each in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def labelled_texts(path: Path, needs_labels: bool = True) -> tuple[list[str], list[str]]:
    """The texts in a table, or in a folder of tables, and their labels. These are left out unless each has one."""
    texts: list[str] = []
    labels: list[str] = []
    spellings: dict[str, str] = {}  # `Positive` and `positive` are one label.
    for file, content in read(path, TABLES).items():
        rows = _from_heading(cells_of(file, content))
        for line, cells in rows:
            if len(cells) != len(rows[0][1]):
                hint = "; put text that has a comma in double quotes" * (len(cells) > len(rows[0][1]))
                refuse(f"{file}, line {line}: {len(cells)} columns, where the first row has {len(rows[0][1])}{hint}")
        if not rows:
            continue
        text_column, label_column, has_heading = _columns(rows)
        if text_column == label_column:
            refuse(f"{file} has labels, and no column of text")
        if label_column is None and needs_labels:
            found = ", ".join(repr(cell[:30]) for cell in rows[0][1][:8])
            refuse(f"{file} has no label: its first row is {found}, and one column must be named `label`")
        for line, cells in rows[has_heading:]:
            if not cells[text_column]:
                refuse(f"{file}, line {line}: the text is empty")
            texts.append(cells[text_column])
            if label_column is not None:
                label = checked_label(cells[label_column], file, line)
                labels.append(spellings.setdefault(label.casefold(), label))
    if not texts:
        refuse(f"the tables of {path} have no rows")
    return texts, labels if len(labels) == len(texts) else []


def checked_label(label: str, file: Path, line: int) -> str:
    if not label:
        refuse(f"{file}, line {line}: the label is empty")
    if label in _MISSING:
        refuse(f"{file}, line {line}: {label!r} stands for no label; remove the row, or if it is a class, rename that")
    return label


def _from_heading(rows: Rows) -> Rows:
    """The rows without a title or a note that stands above the heading."""
    for place, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if "label" in map(str.lower, cells):
            return rows[place:]
    return rows


def _columns(rows: Rows) -> tuple[int, int | None, bool]:
    """The places of the text and of the label, and whether the first row is a heading.

    With no name to go by, the text is the longest column. Of two, the other is the label if its values repeat.
    """
    heading = [cell.lower() for cell in rows[0][1]]
    label = next((heading.index(name) for name in _LABEL_HEADINGS if name in heading), None)
    named = next((heading.index(name) for name in _TEXT_HEADINGS if name in heading), None)
    others = [place for place in range(len(heading)) if place != label] or [0]
    text = max(others, key=lambda place: sum(len(cells[place]) for _, cells in rows)) if named is None else named
    has_heading = label is not None or named is not None
    if label is None and len(heading) == 2:
        counts = Counter(cells[1 - text] for _, cells in rows)
        if len(counts) - has_heading <= len(rows) / 2:
            return text, 1 - text, has_heading or counts[rows[0][1][1 - text]] == 1
    return text, label, has_heading


def cells_of(file: Path, content: str) -> Rows:
    """The line number and cells of each row that is not blank, less a spreadsheet's empty last columns."""
    first = content.lstrip().partition("\n")[0]
    delimiter = next((each for each in "\t;" if each in first), ",")
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        refuse(f"{file}, line {reader.line_num}: {error}; is a quotation mark left open?")
    width = max((place + 1 for _, cells in rows for place, cell in enumerate(cells) if cell), default=0)
    return [(line, cells[:width]) for line, cells in rows]


def _files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in found if file.suffix.lower() in suffixes and file.is_file()]


def read(path: Path, suffixes: tuple[str, ...]) -> dict[Path, str]:
    """The text of a file, or of each of a folder's files, that has one of these endings."""
    if not (files := _files(path, suffixes)):
        refuse(f"{path} is not a {suffixes[0]} file, nor a folder with {suffixes[0]} files in it")
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        refuse(f"the {suffixes[0]} files of {path} come to over {MOST_BYTES >> 20} MiB")
    contents = {}
    for file in files:
        try:
            contents[file] = file.read_text(encoding="utf-8-sig")
        except OSError as error:
            refuse(f"cannot read {file}: {error.strerror}")
        except UnicodeDecodeError:
            contents[file] = "\0"
        if "\0" in contents[file]:
            refuse(f"{file} is not in UTF-8; save it in that encoding")
    return contents
