"""Queries, panels and variables for the InfluxDB data source. The SDK has no type for that source's queries."""

from collections.abc import Sequence
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.runtime import UnknownDataquery
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as looks
from grafana_foundation_sdk.models import dashboard as model

UID = "ibtestbed"
SOURCE = model.DataSourceRef(type_val="influxdb", uid=UID)


class Built(Builder[Any]):
    """Hands a builder an object that is made already."""

    def __init__(self, made: object) -> None:
        self._made = made

    def build(self) -> Any:
        return self._made


def query(text: str, alias: str = "", ref: str = "A", form: str = "time_series", **more: object) -> Builder[Dataquery]:
    fields = {"refId": ref, "datasource": SOURCE.to_json(), "rawQuery": True, "query": text, "resultFormat": form}
    return Built(UnknownDataquery(fields | ({"alias": alias} if alias else {}) | more))


def chosen(*variables: str) -> str:
    """Grafana escapes a value for a pattern, so a name stays a name."""
    return " AND ".join(f'"{name}" =~ /^${{{name}:regex}}$/' for name in variables)


def lines(
    title: str, unit: str, queries: Sequence[tuple[str, str]], span: int = 12, note: str = ""
) -> timeseries.Panel:
    """Each query has its legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(looks.LegendDisplayMode.LIST)
    targets = [query(text, alias, chr(ord("A") + place)) for place, (text, alias) in enumerate(queries)]
    panel = timeseries.Panel().title(title).description(note).datasource(SOURCE).unit(unit).min(0).interval("1s")
    return panel.legend(legend.placement(looks.LegendPlacement.BOTTOM)).targets(targets).span(span).height(8)


def number(title: str, text: str, is_bad: bool = False, unit: str = "none") -> stat.Panel:
    steps = [model.Threshold(color="green"), *([model.Threshold(value=1, color="red")] if is_bad else [])]
    panel = stat.Panel().title(title).datasource(SOURCE).unit(unit).no_value("0").with_target(query(text))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return (
        panel.thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .span(6)
        .height(4)
    )


def rows(title: str, text: str, span: int = 24) -> table.Panel:
    return table.Panel().title(title).datasource(SOURCE).with_target(query(text, form="table")).span(span).height(8)


def states(title: str, text: str) -> statetimeline.Panel:
    panel = statetimeline.Panel().title(title).datasource(SOURCE).interval("1s").merge_values(True)
    return panel.with_target(query(text, "$col")).span(24).height(5)


def variable(name: str, measurement: str, within: Sequence[str] = (), many: bool = False) -> dashboard.QueryVariable:
    text = f'SHOW TAG VALUES FROM "{measurement}" WITH KEY = "{name}"' + (f" WHERE {chosen(*within)}" if within else "")
    # A run's id begins with its time, so the last is the latest.
    order = model.VariableSort.ALPHABETICAL_DESC if name == "run" else model.VariableSort.NATURAL_ASC
    chooser = dashboard.QueryVariable(name).datasource(SOURCE).query(text).sort(order).multi(many).include_all(many)
    if many:
        chooser.all_value(".*").current(model.VariableOption(selected=True, text="All", value="$__all"))
    return chooser.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def annotations(name: str, colour: str, condition: str) -> dashboard.AnnotationQuery:
    text = f'SELECT "text", "kind" FROM "event" WHERE {condition} AND $timeFilter'
    target = query(text, ref="Anno", fromAnnotations=True, textColumn="text", tagsColumn="kind")
    marks = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True).icon_color(colour)
    return marks.target(Built(target.build()))
