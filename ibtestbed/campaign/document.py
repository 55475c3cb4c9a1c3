"""Reads YAML into plain data, and remembers the line of each part.

Every scalar stays text, so that YAML's guesses (``no`` is false, ``1:5`` is 65) never reach a campaign.
"""

import re
from dataclasses import dataclass, field

import yaml

from ibtestbed.errors import InputError
from ibtestbed.schema import Location

MAX_BYTES = 256 * 1024
_MAX_PARTS = 100_000  # With aliases expanded.
_MAX_DEPTH = 20


@dataclass
class Document:
    source: str
    data: object = None
    lines: dict[Location, int] = field(default_factory=dict)

    def line(self, location: Location) -> int:
        """Of the nearest part that was written."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)

    def say(self, line: int, message: str) -> str:
        return f"{self.source}, line {line}: {message}"


def read_document(content: bytes, source: str) -> Document:
    document = Document(source)
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_BYTES // 1024} KiB for a campaign.")
    try:
        # The scanner slows with the square of the depth, so the depth is checked as it goes.
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise InputError(f"{source} is nested more than {_MAX_DEPTH} deep.")
        roots = [root for root in yaml.compose_all(content, yaml.SafeLoader) if not _is_null(root)]
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{source} is not UTF-8 text ({error.reason}, at position {error.position}). Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(document, error, content)) from None
    if not roots:
        raise InputError(f"{source} is empty. `ibtestbed init DIR` writes a campaign to start from.")
    if len(roots) > 1:
        raise InputError(document.say(roots[1].start_mark.line + 1, "a second document; a file holds one campaign"))
    document.lines[()] = roots[0].start_mark.line + 1
    document.data = _Builder(document).build(roots[0], ())
    return document


def _syntax_message(document: Document, error: yaml.MarkedYAMLError, content: bytes) -> str:
    # Text that was copied from a web page has these, and YAML trips over them some lines later.
    if pasted := re.search(rb"(?m)(^ *-?|:)\xc2\xa0", content):
        return document.say(content.count(b"\n", 0, pasted.start()) + 1, "a no-break space; type plain spaces")
    message = f"not valid YAML: {error.problem}"
    if "'\\t'" in message:
        message += "; use spaces, not tabs"
    elif error.context and error.context_mark:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    return document.say(error.problem_mark.line + 1 if error.problem_mark else 1, message)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


class _Builder:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._parts = 0

    def build(self, node: yaml.Node, location: Location, depth: int = 0) -> object:
        self._parts += 1
        if self._parts > _MAX_PARTS or depth > _MAX_DEPTH:
            raise self._error(node, f"aliases expand past {_MAX_PARTS:,} parts or {_MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth)
        if isinstance(node, yaml.SequenceNode):
            self._document.lines |= {(*location, n): item.start_mark.line + 1 for n, item in enumerate(node.value)}
            return [self.build(item, (*location, n), depth + 1) for n, item in enumerate(node.value)]
        return None if _is_null(node) else node.value

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key, value in node.value:
            if key.tag == "tag:yaml.org,2002:merge":
                for part in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.build(part, location, depth + 1)
                    if not isinstance(merged, dict):
                        raise self._error(key, "'<<' takes the alias of a mapping")
                    mapping |= merged
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a word")
            if "\N{NO-BREAK SPACE}" in key.value:
                raise self._error(key, f"{key.value!r} holds a no-break space; type plain spaces")
            if key.value in first_lines:
                raise self._error(key, f"repeated key {key.value!r}; it is also on line {first_lines[key.value]}")
            first_lines[key.value] = self._document.lines[*location, key.value] = key.start_mark.line + 1
            if key.tag != "tag:yaml.org,2002:merge":
                mapping[key.value] = self.build(value, (*location, key.value), depth + 1)
        return mapping

    def _error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(self._document.say(node.start_mark.line + 1, message))
