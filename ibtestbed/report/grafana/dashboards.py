"""The four dashboards."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from ibtestbed.diagnosis.errors import COUNTERS
from ibtestbed.report.grafana.parts import annotations, chosen, lines, number, rows, states, variable

MARK = "Written by ibtestbed."
_BY_PORT = '"node", "port"'
_PORT_LEGEND = "$tag_node:$tag_port"
_FINDINGS = "\"phase\" = 'detected'"
_FAULTS = "\"kind\" != 'trial' AND (\"phase\" = 'started' OR \"phase\" = 'reverted')"
_ERRORS = [name for names in COUNTERS.values() for name in names]
# The state of each port that has a cable, as last read.
_LAST = (
    '(SELECT last("up") AS "up", last("saturated") AS "saturated", last("rate") AS "rate" FROM "ib_port" '
    f'WHERE "peer" != \'\' AND $timeFilter GROUP BY {_BY_PORT}, "peer", "peer_port")'
)


def _rate(counter: str, where: str = "", factor: int = 1, by: str = _BY_PORT) -> str:
    """A counter that is reset falls, and that one step is left out."""
    change = f'non_negative_derivative(last("{counter}"), 1s)' + (f" * {factor}" if factor > 1 else "")
    condition = f"{where} AND $timeFilter" if where else "$timeFilter"
    return f'SELECT {change} AS "rate" FROM "ib_port" WHERE {condition} GROUP BY time($__interval), {by} fill(none)'


def _waiting(where: str) -> str:
    """The share of its time that each port waits. A tick's length depends on the chip and on the link's rate."""
    share = 'non_negative_derivative(last("port_xmit_wait"), 1s) * last("tick_s")'
    condition = f"{where} AND $timeFilter"
    return (
        f'SELECT {share} AS "share" FROM "ib_port" WHERE {condition} GROUP BY time($__interval), {_BY_PORT} fill(none)'
    )


def _each_node(counter: str, factor: int = 1) -> str:
    inner = _rate(counter, chosen("node"), factor)
    return f'SELECT sum("rate") FROM ({inner}) WHERE $timeFilter GROUP BY time($__interval), "node" fill(none)'


def _rising(counter: str) -> tuple[str, str]:
    """Only the ports at which it moved."""
    inner = _rate(counter, chosen("node"))
    return f'SELECT "rate" FROM ({inner}) WHERE "rate" > 0 GROUP BY {_BY_PORT}', f"{_PORT_LEGEND} {counter}"


def _job(value: str, by: str, variables: Sequence[str] = ("run", "trial")) -> tuple[str, str]:
    text = f'SELECT {value} FROM "workload" WHERE {chosen(*variables)} AND $timeFilter'
    return f'{text} GROUP BY time($__interval), "{by}" fill(none)', f"$tag_{by}" if by != "rank" else "rank $tag_rank"


def _events(title: str, condition: str) -> Builder[model.Panel]:
    text = f'SELECT "kind", "target", "phase", "text" FROM "event" WHERE {condition} AND $timeFilter'
    return rows(title, f"{text} ORDER BY time DESC LIMIT 200")


def _board(
    name: str,
    title: str,
    since: str,
    variables: Sequence[Builder[model.VariableModel]],
    panels: Sequence[Builder[model.Panel]],
) -> dashboard.Dashboard:
    board = dashboard.Dashboard(title).uid(f"ibtestbed-{name}").description(MARK).tags(["ibtestbed"])
    others = dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags(["ibtestbed"])
    board.time(f"now-{since}", "now").tooltip(model.DashboardCursorSync.CROSSHAIR).link(others.keep_time(True))
    for place, panel in enumerate(panels, 1):
        panel.build().id_val = place
        board.with_panel(panel)
    return board.variables(list(variables))


def _fabric() -> dashboard.Dashboard:
    waits = _waiting(chosen("node"))
    longest = f'SELECT max("share") FROM ({waits}) WHERE $timeFilter GROUP BY time($__interval), "node" fill(none)'
    panels = [
        number("Ports up", f'SELECT sum("up") FROM {_LAST}'),
        number("Cabled ports down", f'SELECT count("up") FROM {_LAST} WHERE "up" = 0', is_bad=True),
        number("Saturated counters", f'SELECT sum("saturated") FROM {_LAST}', is_bad=True),
        number("Findings", f'SELECT count("text") FROM "event" WHERE {_FINDINGS} AND $timeFilter', is_bad=True),
        _events("Findings, and their ends", f"({_FINDINGS} OR \"phase\" = 'cleared')"),
        lines("Sent by each node", "bps", [(_each_node("port_xmit_data", 8), "$tag_node")]),
        lines("Waiting to send", "cps", [(_each_node("port_xmit_wait"), "$tag_node")], note="Ticks of PortXmitWait."),
        lines("Time spent waiting", "percentunit", [(longest, "$tag_node")], 24, "At each node's worst port."),
        lines("Errors, discards and refused P_Keys", "cps", list(map(_rising, _ERRORS))),
        lines("Links going down", "cps", [_rising("link_downed_counter")]),
        rows("Down now", f'SELECT "up" FROM {_LAST} WHERE "up" = 0 GROUP BY {_BY_PORT}, "peer", "peer_port"'),
    ]
    board = _board("fabric", "Fabric health", "1h", [variable("node", "ib_port", many=True)], panels)
    return board.refresh("10s").annotation(annotations("Findings", "orange", _FINDINGS))


def _port() -> dashboard.Dashboard:
    own = chosen("node", "port")

    def last(*fields: str) -> str:
        values = ", ".join(f'last("{field}") AS "{field}"' for field in fields)
        return f'SELECT {values} FROM "ib_port" WHERE {own} AND $timeFilter'

    def both_ways(counter: str, factor: int = 1) -> list[tuple[str, str]]:
        return [
            (_rate(f"port_{way}_{counter}", own, factor), name) for way, name in [("xmit", "sent"), ("rcv", "received")]
        ]

    panels = [
        states("State", f"{last('state', 'physical_state')} GROUP BY time($__interval) fill(none)"),
        lines("Data", "bps", both_ways("data", 8)),
        lines("Packets", "pps", both_ways("pkts")),
        lines("Link rate", "Gbits", [(f"{last('rate')} GROUP BY time($__interval) fill(none)", "rate")]),
        lines("Waiting to send", "cps", [(_rate("port_xmit_wait", own), "ticks")]),
        lines("Time spent waiting", "percentunit", [(_waiting(own), "share")]),
        lines("Errors", "cps", [(_rate(name, own), name) for name in [*_ERRORS, "link_downed_counter"]]),
        rows("Totals", f'{last("saturated", "link_downed_counter", *_ERRORS)} GROUP BY "guid", "peer", "peer_port"'),
    ]
    variables = [variable("node", "ib_port"), variable("port", "ib_port", ["node"])]
    board = _board("port", "One port", "1h", variables, panels).refresh("10s")
    return board.annotation(annotations("Findings", "orange", _FINDINGS))


def _campaign() -> dashboard.Dashboard:
    own = chosen("run", "trial")
    panels = [
        lines("Step time", "s", [_job('max("step_time_s")', "rank")], note="The longest in each interval."),
        lines("Request latency", "s", [_job('max("latency_s")', "rank")], note="Of inference. The longest in each."),
        lines("Loss", "none", [_job('mean("loss")', "trial")]),
        lines("Held-out accuracy", "percentunit", [_job('last("accuracy")', "trial")]),
        lines("Sent by each node", "bps", [(_each_node("port_xmit_data", 8), "$tag_node")]),
        lines("Errors, and links going down", "cps", list(map(_rising, [*_ERRORS, "link_downed_counter"]))),
        _events("Events", own),
    ]
    variables = [
        variable("run", "event"),
        variable("trial", "event", ["run"], many=True),
        variable("node", "ib_port", many=True),
    ]
    board = _board("campaign", "Live campaign", "10m", variables, panels).refresh("5s")
    board.annotation(annotations("Faults", "red", f"{own} AND {_FAULTS}"))
    board.annotation(annotations("Findings", "orange", f"{own} AND {_FINDINGS}"))
    return board.annotation(annotations("Trials", "blue", f"{own} AND \"kind\" = 'trial'"))


def _trials() -> dashboard.Dashboard:
    def compared(title: str, field: str, *more: str) -> Builder[model.Panel]:
        values = [f'count("{field}") AS "count"', f'median("{field}") AS "median_s"', *more]
        values[2:2] = [f'percentile("{field}", 99) AS "p99_s"', f'max("{field}") AS "max_s"']
        where = f"{chosen('run', 'trial')} AND \"rank\" = '0' AND $timeFilter"
        return rows(title, f'SELECT {", ".join(values)} FROM "workload" WHERE {where} GROUP BY "scenario", "trial"')

    panels = [
        compared("Steps", "step_time_s", 'last("loss") AS "last_loss"', 'last("accuracy") AS "accuracy"'),
        compared("Requests", "latency_s", 'mean("tries") AS "tries"'),
        lines("Median step time", "s", [_job('median("step_time_s")', "trial")]),
        lines("Loss", "none", [_job('mean("loss")', "trial")]),
    ]
    variables = [variable("run", "workload"), variable("trial", "workload", ["run"], many=True)]
    return _board("trials", "Trials compared", "7d", variables, panels)


def dashboards() -> list[model.Dashboard]:
    return [board.build() for board in (_fabric(), _port(), _campaign(), _trials())]
