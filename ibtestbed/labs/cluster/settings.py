"""The inventory's variables that the cluster lab reads. Each has the prefix ``ibtestbed_``."""

import difflib
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ibtestbed import paths
from ibtestbed.errors import InputError, unknown
from ibtestbed.units import Seconds

PREFIX = "ibtestbed_"
ROLES = ("rdma", "opensm", "ipoib", "failover", "clock", "python", "influxdb", "grafana", "monitor")


def _words(value: Any) -> Any:
    """An INI file has no lists."""
    return [word.strip("'\"") for word in re.findall(r"[^\s,\[\]]+", value)] if isinstance(value, str) else value


def _command(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _target(value: Any) -> Any:
    """YAML reads a GUID with no quotes as a number."""
    return f"{value:#018x}" if type(value) is int else value


def _number(value: Any) -> int:
    if not re.fullmatch(r"0x[0-9a-fA-F]{1,16}|[1-9]\d*|0", text := str(value).strip()):
        raise ValueError("it must be a number, such as 0x1234abcd")
    return int(text, 0)


def _plain_path(path: str) -> str:
    if not re.fullmatch(r"(/[\w.+-]+)+", path.rstrip("/")) or len(path) > 80:
        raise ValueError("it must be a full path of up to 80 characters, with no space or quote in it")
    return path.rstrip("/")


def _known_role(role: str) -> str:
    if role not in ROLES:
        raise ValueError(unknown("role", role, ROLES))
    return role


_Targets = Annotated[tuple[Annotated[str, BeforeValidator(_target)], ...], BeforeValidator(_words)]
_Number = Annotated[int, BeforeValidator(_number)]
_Secret = Annotated[str, BeforeValidator(lambda value: str(value).strip())]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    allow: _Targets = ()
    deny: _Targets = ()
    names: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], _Number] = {}
    interface: str | None = None
    address: str | None = None
    rate_gbps: float | None = None
    m_key: Annotated[_Number, Field(repr=False)] = 0
    power_command: Annotated[tuple[str, ...], BeforeValidator(_command)] = ()
    collector: Literal["mad", "perfquery"] = "mad"
    lease: Annotated[Seconds, Field(ge=3)] = 30.0
    folder: Annotated[str, AfterValidator(_plain_path)] | None = None
    skip_roles: Annotated[tuple[Annotated[str, AfterValidator(_known_role)], ...], BeforeValidator(_words)] = ()
    lab: Literal["cluster", "vm"] = "cluster"
    # These are the roles'.
    python_folder: str | None = None
    rdma_stack: Literal["rdma-core", "mlnx_ofed", "doca_ofed"] | None = None
    influxdb_address: str = "127.0.0.1"
    influxdb_port: int = 8086
    influxdb_password: Annotated[_Secret, Field(repr=False)] = ""
    grafana_port: int = 3000
    grafana_password: Annotated[_Secret, Field(repr=False)] = ""


VARIABLES = [PREFIX + name for name in Settings.model_fields]


def read_settings(host: str, values: Mapping[str, Any], variables: Iterable[str]) -> Settings:
    """``variables`` are the names of all that the host has. A misspelt ``ibtestbed_deny`` must not go unseen."""
    for name in set(variables) - set(_known()):
        own = [each.removeprefix(PREFIX) for each in _known()]
        if meant := difflib.get_close_matches(name.lower()[len(PREFIX) :], own, n=1, cutoff=0.75):
            raise InputError(
                f"In the inventory, {host} has an {unknown('variable', name, _known(), PREFIX + meant[0])}"
            )
    try:
        given = {name.removeprefix(PREFIX): value for name, value in values.items() if value not in (None, "")}
        return Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]  # Its input is left out, since that may be a secret.
        why = str(first.get("ctx", {}).get("error") or first["msg"].replace("Input", "it"))
        raise InputError(f"In the inventory, {PREFIX}{first['loc'][0]} of {host}: {why}.") from None


@cache
def _known() -> list[str]:
    specs = (yaml.safe_load(file.read_bytes()) for file in (paths.DATA / "roles").glob("*/meta/argument_specs.yml"))
    return [*VARIABLES, *(name for spec in specs for name in spec["argument_specs"]["main"]["options"])]
