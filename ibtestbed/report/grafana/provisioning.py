"""The files that Grafana reads from its provisioning folder.

As a program, it prints those that the Grafana role installs, as JSON.
"""

import json
from pathlib import Path
from typing import Any

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from ibtestbed.report.grafana.alerts import rules
from ibtestbed.report.grafana.dashboards import MARK, dashboards
from ibtestbed.report.grafana.parts import UID
from ibtestbed.store.influx_server import DATABASE, Server

_FOLDER = "InfiniBand"
_NOT_IN_FILES = ("folderUID", "orgID", "ruleGroup")  # The API's rule has them, and a file's does not.


def is_ours(content: bytes) -> bool:
    return MARK.encode() in content


def _plain(made: object) -> Any:
    return json.loads(JSONEncoder().encode(made))


def _yaml(**content: object) -> str:
    return f"# {MARK}\n" + yaml.safe_dump({"apiVersion": 1, **content}, sort_keys=False, width=1000)


def _literal(text: str) -> str:
    """Grafana takes a dollar sign in a provisioning file for a variable's, but not within a rule's query."""
    return text.replace("$", "$$")


def _alerting() -> str:
    listed = [{key: value for key, value in _plain(rule).items() if key not in _NOT_IN_FILES} for rule in rules()]
    return _yaml(groups=[{"orgId": 1, "name": UID, "folder": _FOLDER, "interval": "1m", "rules": listed}])


def without_source(place: str) -> dict[str, str]:
    """``place`` is where Grafana will find these files."""
    provider = {"name": UID, "folder": _FOLDER, "type": "file", "options": {"path": f"{place}/dashboards/{UID}"}}
    boards = {
        f"dashboards/{UID}/{board.uid}.json": json.dumps(_plain(board), indent=2) + "\n" for board in dashboards()
    }
    return {f"dashboards/{UID}.yml": _yaml(providers=[provider]), f"alerting/{UID}.yml": _alerting(), **boards}


def _source(server: Server) -> str:
    """It holds no secret: Grafana takes that from its own environment."""
    source: dict[str, Any] = {"name": UID, "uid": UID, "type": "influxdb", "access": "proxy"}
    source |= {"url": "${IBTESTBED_INFLUX_URL}", "jsonData": {"dbName": _literal(server.bucket), "httpMode": "POST"}}
    # InfluxDB 1.8 takes USER:PASSWORD as a token, and a server that wants none ignores it.
    source["jsonData"]["httpHeaderName1"] = "Authorization"
    source["secureJsonData"] = {"httpHeaderValue1": "Token ${IBTESTBED_INFLUX_TOKEN}"}
    return _yaml(datasources=[source])


def for_a_folder(server: Server | None) -> dict[str, str]:
    compose = Path(__file__).with_name("compose.yml").read_text(encoding="utf-8")
    source = _source(server or Server("", DATABASE))
    return without_source("${GF_PATHS_PROVISIONING}") | {f"datasources/{UID}.yml": source, "compose.yml": compose}


if __name__ == "__main__":
    print(json.dumps(without_source("/etc/grafana/provisioning")))
