"""The terminal. Nothing printed is read as markup, since names come from users and from the fabric."""

from collections.abc import Sequence

from rich.console import Console

_MOST_NAMED = 12

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(text: str) -> None:
    errors.print(f"warning: {text}", style="yellow")


def some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
