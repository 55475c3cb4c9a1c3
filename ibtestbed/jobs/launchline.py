"""A user's command line: how it is read and filled in, and what in it could not work on the job's nodes."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from posixpath import basename
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo

from ibtestbed.jobs.base import Word
from ibtestbed.schema import MistakeError

# torchrun itself fills in ${local_rank}.
_EXPANSION = re.compile(r"\$[A-Za-z_]\w*|\$\{(?!local_rank\})[A-Za-z_]\w*(?:\}|:?[-=?+#%])|\$\(\w*|`\w+")
# A value of `env` may be a password, so only a whole name in capitals counts. The linker fills in its own three.
_VARIABLE = re.compile(r"(?<![^:/=\s])\$\{?(?!(?:ORIGIN|LIB|PLATFORM)\b)[A-Z_][A-Z0-9_]*\}?(?![^:/\s])")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_INTERPRETER = re.compile(r"(ba|da|a|z|k|c|tc|fi)?sh|python[\d.]*|perl|ruby")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# These options of torchrun's take no value.
_SWITCHES = ("--standalone", "--module", "--no-python", "--run-path", "--virtual-local-rank", "--use-env")
_PLACING = ("--nnodes", "--node-rank", "--rdzv-backend", "--rdzv-endpoint", "--master-addr", "--local-addr")
_LEAVE_OUT = "Leave out torchrun's options for nodes and rendezvous: it is given them"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|0\.0\.0\.0|\[?::1\]?)(:\d+)?")


def _read_command(value: Any, info: ValidationInfo) -> Any:
    """Text is split as a shell would split it. Whatever else a shell would do to it is refused."""
    nodes = info.data.get("nodes") or ()
    if isinstance(value, list):  # To YAML, a bare {seed} in a list is a mapping with no value.
        value = [f"{{{next(iter(word))}}}" if _is_bare_field(word) else word for word in value]
    if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        _refuse_expansions(value, nodes)
    return _split(value, nodes) if isinstance(value, str) else value


def _is_bare_field(word: object) -> bool:
    return isinstance(word, dict) and list(word.values()) == [None]


@lru_cache(maxsize=16)  # Each point of a sweep reads the same line again.
def _split(text: str, nodes: tuple[str, ...]) -> tuple[str, ...]:
    words = tuple(shlex.split(text))
    bare = shlex.split(text, posix=False) if words else []
    if operators := [word for word in bare if re.fullmatch(r"&&?|\|\|?|;|<|[12]?>.*", word)]:
        raise ValueError(f"no shell reads it, so {operators[0]!r} would be a plain word; write [sh, -c, '...']")
    _refuse_expansions(shlex.split(_QUOTED.sub(_without_literal_signs, text)), nodes)
    return words


def _write_command(words: Sequence[str]) -> str | list[str]:
    """Write it so that it reads back the same. Only text can say that a dollar sign is meant as it stands."""
    return shlex.join(words) if _expansions(words) else list(words)


def _without_literal_signs(quoted: re.Match[str]) -> str:
    """Within double quotes, only a backslash keeps a shell from expanding."""
    return re.sub(r"\\[$`]" if quoted[0].startswith('"') else r"[$`]", "_", quoted[0])


def _refuse_expansions(words: Sequence[str], nodes: Sequence[str]) -> None:
    if not (found := _expansions(words)):
        return
    problem = f"no shell reads it, so {' and '.join(name[:50] for name in found[:5])} would never be expanded"
    if nodes and (why := contradiction(words, len(nodes), nodes)):
        raise ValueError(f"{problem}; and {why}")
    if _PLACING & _torchrun_options(words).keys():
        raise ValueError(f"{problem}. {_LEAVE_OUT}")
    raise ValueError(
        f"{problem}; write the value out, or [sh, -c, '...']. In a command given as text, single quotes keep a plain $"
    )


def _expansions(words: Sequence[str]) -> list[str]:
    """What a shell would expand, outside a script that is handed to an interpreter, as in ``sh -c SCRIPT``."""
    found: list[str] = []
    is_interpreted = is_script = False
    for word in words:
        if not is_script:
            found += _EXPANSION.findall(word)
        if _INTERPRETER.fullmatch(basename(word)):
            is_interpreted = True
        elif word == "-m" or word.endswith((".py", ".sh")):
            is_interpreted = False
        is_option = word.startswith("-") and word[1:].isalpha()
        is_script = is_interpreted and is_option and (is_script or "c" in word or "e" in word)
    return list(dict.fromkeys(found))


def _torchrun_options(words: Sequence[str]) -> dict[str, str]:
    """The options before torchrun's script, by their full names. Underscores and abbreviations are understood."""
    rest = iter(words)
    launcher = next((word for word in rest if basename(word) in _TORCHRUN or word.endswith(".py")), ".py")
    options: dict[str, str] = {}
    while not launcher.endswith(".py") and (word := next(rest, "")).startswith("-") and word != "--":
        typed, equals, value = word.partition("=")
        meant = [name for name in (*_SWITCHES, *_PLACING) if name.startswith(typed.replace("_", "-"))]
        name = meant[0] if len(meant) == 1 else typed
        is_whole = equals or name in (*_SWITCHES, "-m") or re.fullmatch(r"-[rt].+", name)
        options[name] = value if is_whole else next(rest, "")
    return options


def contradiction(words: Sequence[str], ranks: int, nodes: Sequence[str]) -> str | None:
    """What torchrun is told that cannot hold, since the same line runs on every node. ``nodes`` may be empty."""
    options, found = _torchrun_options(words), []
    is_static = options.get("--rdzv-backend", "static") == "static"
    if "--standalone" in options:
        found.append(f"--standalone is for a job on one node, and this one has {ranks}")
    if span := re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9})", options.get("--nnodes", "")):
        # A static rendezvous waits for the most.
        least = int(span[2] if is_static else span[1] or span[2])
        if not least <= ranks <= int(span[2]):
            found.append(f"--nnodes is {span[0]}, and the job has {ranks} nodes")
    if is_static and "--node-rank" in options:
        found.append("--node-rank would give every node the same rank")
    if not is_static and "--rdzv-endpoint" not in options:
        found.append("--rdzv-backend with no endpoint would have each node wait at its own address")
    meeting = "--rdzv-endpoint" if "--rdzv-endpoint" in options else "--master-addr"
    for name in (meeting, "--local-addr"):
        if _LOOPBACK.fullmatch(options.get(name, "")):
            found.append(f"{name} {options[name]} is another machine on each node")
    if is_static and options.get(meeting, "").partition(":")[0] in nodes[1:]:
        found.append(f"{meeting} is not the job's first node, {nodes[0]}")
    return f"{'; '.join(found)}. {_LEAVE_OUT}" if found else None


def starts_torchrun(words: Sequence[str]) -> bool:
    """Whether the command is torchrun, which starts a node's workers itself."""
    before_script = takewhile(lambda word: not word.endswith(".py"), words)
    return any(basename(word) in _TORCHRUN for word in before_script)


def mentions_torchrun(words: Sequence[str]) -> bool:
    """Whether the command is torchrun, or a script for ``sh -c`` that starts it."""
    return starts_torchrun(words) or any(
        starts_torchrun(part.split()) for word in words for part in re.split("[;&|\n]", word)
    )


def workers_asked_for(words: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The value of torchrun's --nproc-per-node, even within a script for ``sh -c``."""
    found = re.search(r"--nproc[-_]per[-_]node[= ]+(\S+)", " ".join(words))
    return found[1] if found else env.get("PET_NPROC_PER_NODE")


def without_other_launcher(words: Sequence[str]) -> list[str]:
    """`accelerate launch` and `deepspeed` would start workers on one node alone, and their scripts need neither."""
    launcher = {"accelerate": ["launch"], "deepspeed": []}.get(basename(words[0]))
    if launcher is None or list(words[1 : 1 + len(launcher)]) != launcher:
        return list(words)
    rest = list(words[1 + len(launcher) :])
    if not rest or not rest[0].endswith(".py"):
        name = " ".join([basename(words[0]), *launcher])
        advice = f"write `{name} SCRIPT.py ...`, and set `nodes` and `ranks_per_node`"
        raise MistakeError(
            f"command: the testbed starts the ranks, so `{name}` takes no options here; {advice}", "command"
        )
    return rest


def filled(text: str, values: Mapping[str, object]) -> str:
    """The text with each ``{name}`` replaced. ``{{name}}`` stands for ``{name}`` itself, and ``${name}`` is left."""

    def value_of(found: re.Match[str]) -> str:
        return found[0][1:-1] if found["escaped"] else str(values[found["name"]])

    names = "|".join(values)
    return re.sub(rf"(?P<escaped>\{{\{{(?:{names})\}}\}})|(?<!\$)\{{(?P<name>{names})\}}", value_of, text)


def check_shell_habits(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Raise MistakeError for what only a shell would understand."""
    if re.match(r"\w+=", command[0]):
        raise MistakeError(f"no shell reads the command, so put {command[0]} under 'env'", "command")
    for name, value in env.items():
        if variable := _VARIABLE.search(value):
            advice = "write the value out, or set it within [sh, -c, '...']"
            raise MistakeError(f"{name}: no shell reads it, so {variable[0]} is never expanded; {advice}", "env", name)


def files_named(command: Sequence[str]) -> list[str]:
    """The job's folder, the program if it is named by a path, and the first script."""
    words = [word for word in command if "=" not in word and "{" not in word]
    programs = [word for word in command[:1] if "/" in word and word in words]
    scripts = [word for word in words if word.endswith(".py")]
    return [".", *programs, *scripts[:1]]


LaunchLine = Annotated[
    tuple[Word, ...], BeforeValidator(_read_command), Field(min_length=1), PlainSerializer(_write_command)
]
Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Word]
