"""What the load asks an HTTP server, and how its answers are read, OpenAI's streams among them."""

from __future__ import annotations

import argparse
import json
import re
import time
import zlib
from http.client import HTTPResponse
from typing import Any

import textfiles
from runtime import in_one_line, refuse

_TOKENS, _PROMPT_WORDS = 16, 12
_MOST_ANSWER_BYTES = 64 << 20


class BadAnswerError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Questions:
    """With a ``model`` it speaks OpenAI's protocol, with a ``body`` it posts that, and with neither it gets a page."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.path: str = options.path or ("/v1/chat/completions" if options.model else "/")
        self._model: str = options.model or ""
        self._is_greedy = bool(options.model and not options.body)  # Then a prompt has one answer.
        self._template = json.loads(options.body) if options.body else None
        if self._is_greedy:
            chat = {"messages": [{"role": "user", "content": "{prompt}"}]}
            self._template = {"model": "{model}", **(chat if "chat" in self.path else {"prompt": "{prompt}"})}
            self._template |= {"max_tokens": options.tokens or _TOKENS, "temperature": 0, "stream": True}
        self.method = "GET" if self._template is None else "POST"
        self._prompts, self._labels = _prompts(options)
        if options.data and "{prompt}" not in json.dumps(self._template):
            refuse("`data` needs a `model`, or a `body` with {prompt} in it")
        names = sorted(set(self._labels), key=len, reverse=True)
        self._any_label = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, names))})(?!\w)", re.IGNORECASE)

    def body(self, number: int) -> bytes | None:
        values = {"{prompt}": self._prompts[(number - 1) % len(self._prompts)], "{model}": self._model}
        return None if self._template is None else json.dumps(_filled(self._template, values)).encode()

    def read(self, number: int, response: HTTPResponse, due: float, limit_s: float) -> dict[str, object]:
        """What to report of an answer. Raises BadAnswerError for one that is an error, or is cut short."""
        if not 200 <= response.status < 300:
            said = f"HTTP {response.status} {response.reason}, to {self.method} {self.path}"
            if response.headers.get_content_type() != "text/html":
                said += f": {response.read(200).decode(errors='replace')}"
            raise BadAnswerError(said, response.status)
        told: dict[str, object] = {}
        if response.headers.get_content_type() == "text/event-stream":
            text, told = _read_stream(response, due, limit_s)
        else:
            text = _read_whole(response, due + limit_s)
        told["latency_s"] = time.monotonic() - due
        if self._is_greedy:
            told["answer"] = [zlib.crc32(text.encode(errors="replace"))]
        if self._labels:
            first = self._any_label.search(text)
            wanted = self._labels[(number - 1) % len(self._labels)]
            told["right"] = first is not None and first[0].lower() == wanted.lower()
        return told


def _prompts(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    if not options.data:
        paragraphs = (line.split() for line in textfiles.text(None).splitlines())
        return [" ".join(words[:_PROMPT_WORDS]) for words in paragraphs if len(words) >= _PROMPT_WORDS], []
    if textfiles.has_tables(options.data):
        return textfiles.labelled_texts(options.data, needs_labels=False)
    if not (lines := [line.strip() for line in textfiles.text(options.data).splitlines() if line.strip()]):
        refuse(f"{options.data} has no prompts")
    return lines, []


def _filled(template: Any, values: dict[str, str]) -> Any:
    if isinstance(template, dict):
        return {key: _filled(each, values) for key, each in template.items()}
    if isinstance(template, list):
        return [_filled(each, values) for each in template]
    if isinstance(template, str):
        return re.sub(r"\{prompt\}|\{model\}", lambda found: values[found[0]], template)
    return template


def _as_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _first_choice(message: dict[str, Any]) -> dict[str, Any]:
    choices = message.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}


def _text_of(choice: dict[str, Any]) -> str:
    return str(choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or "")


def _read_whole(response: HTTPResponse, until: float) -> str:
    data = bytearray()
    while piece := response.read1(1 << 16):
        data += piece
        if time.monotonic() > until or len(data) > _MOST_ANSWER_BYTES:
            raise BadAnswerError("the answer did not end")
    if response.length:
        raise BadAnswerError("the answer was cut short")
    if choice := _first_choice(_as_object(bytes(data))):
        return _text_of(choice)
    try:
        return " ".join(_words_in(json.loads(data)))
    except (ValueError, RecursionError):
        return data.decode(errors="replace")


def _words_in(value: object) -> list[str]:
    """The texts and whole numbers among JSON's values. Its keys are left out, since scores may be listed by label."""
    if isinstance(value, dict):
        value = [value["label"]] if "label" in value else list(value.values())
    if isinstance(value, list):
        return [word for each in value for word in _words_in(each)]
    return [str(value)] if isinstance(value, (str, int)) else []


def _read_stream(response: HTTPResponse, due: float, limit_s: float) -> tuple[str, dict[str, object]]:
    """The text of a stream of server-sent events, when its first token came, and how many tokens it had."""
    pieces: list[str] = []
    first_s, counted, is_open = None, None, False
    while line := response.readline(1 << 20):
        now_s, (field, _, data) = time.monotonic() - due, line.partition(b":")
        if now_s > limit_s:
            raise BadAnswerError("the stream did not end")
        if field != b"data":
            continue
        message = _as_object(data)
        if message.get("error"):
            raise BadAnswerError(f"the stream had an error: {in_one_line(message['error'])}")
        counted = (message.get("usage") or {}).get("completion_tokens") or counted
        if data.strip() == b"[DONE]":
            is_open = False
        elif choice := _first_choice(message):
            is_open = not choice.get("finish_reason")
            thought = (choice.get("delta") or {}).get("reasoning_content")
            pieces += [_text_of(choice)] if _text_of(choice) or thought else []
        elif "choices" not in message:  # It is a stream of the server's own kind, and each event is a piece.
            pieces.append(data.decode(errors="replace").strip())
        first_s = now_s if pieces and first_s is None else first_s
    if is_open:
        raise BadAnswerError("the stream was cut short")
    return "".join(pieces), {"first_token_s": first_s, "tokens": counted or len(pieces)}
