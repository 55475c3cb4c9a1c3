"""Cuts what a rank prints into lines, each with its time."""

import re

# Its text, with a newline; when it was printed; and whether it is a frame: one drawing of a progress bar.
PrintedLine = tuple[str, float, bool]

_LONGEST_LINE = 1 << 16
_PAUSE_S = 0.01
# A bar goes back to the line's start by a carriage return, by backspaces, or by the escape code for the first column.
_RETURN = re.compile(r"\x08+|\x1b\[[01]?G")


class Stream:
    """A rank's stdout or stderr.

    Most bars print the carriage return first, so nothing ends a frame until the next one is drawn.
    A frame therefore has the time of its own text, and can be looked at as soon as the stream pauses.
    """

    def __init__(self) -> None:
        self._text = ""  # Of the line that has not ended.
        self._t = 0.0
        self._is_frame = False

    def add(self, text: str, t: float) -> list[PrintedLine]:
        """The lines that this text ends."""
        if "\x08" in text or "\x1b" in text:
            text = _RETURN.sub("\r", text)
        lines: list[PrintedLine] = []
        for number, part in enumerate(text.replace("\r\n", "\n").split("\r")):
            if number:
                self._is_frame = True
                lines += self.end()
            first, *others = part.split("\n")
            self._text += first
            if first or (others and not self._is_frame):
                self._t = t
            if others:
                if self._text or not self._is_frame:
                    lines.append((f"{self._text}\n", self._t, self._is_frame))
                self._text, self._t, self._is_frame = others.pop(), t, False
                lines += [(f"{line}\n", t, False) for line in others]
        return lines + self.end() if len(self._text) >= _LONGEST_LINE else lines

    def paused_frame(self, t: float) -> str:
        """The frame that has not ended, if nothing has been added to it for a while before ``t``."""
        return self._text if self._is_frame and t - self._t >= _PAUSE_S else ""

    def end(self) -> list[PrintedLine]:
        """Take the line that has not ended as a whole one, unless it is blank."""
        text, self._text = self._text, ""
        return [(f"{text}\n", self._t, self._is_frame)] if text.strip() else []
