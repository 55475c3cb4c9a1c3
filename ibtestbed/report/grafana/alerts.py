"""The alert rules. Each has an instance for each port that it holds of."""

from grafana_foundation_sdk.builders import alerting, expr
from grafana_foundation_sdk.models import alerting as model

from ibtestbed.diagnosis.errors import COUNTERS
from ibtestbed.report.grafana.parts import UID, query

_WINDOW_S = 600
_EXPRESSION = "__expr__"
_BY_PORT = '"node", "port", "peer", "peer_port"'
_PLACE = "{{ $labels.node }}:{{ $labels.port }}"


def _rise(counters: tuple[str, ...]) -> str:
    """Each step up is added, so that a reset hides nothing."""
    steps = ", ".join(f'non_negative_difference("{name}") AS "{name}"' for name in counters)
    total = " + ".join(f'sum("{name}")' for name in counters)
    inner = f'SELECT {steps} FROM "ib_port" WHERE $timeFilter GROUP BY {_BY_PORT}'
    return f"SELECT {total} FROM ({inner}) GROUP BY {_BY_PORT}"


def _of_ports(value: str, condition: str = "") -> str:
    return f'SELECT {value} FROM "ib_port" WHERE {condition}$timeFilter GROUP BY {_BY_PORT}'


def _rule(name: str, title: str, text: str, above: float, summary: str, wait: str = "0s") -> alerting.Rule:
    window = model.RelativeTimeRange(from_val=_WINDOW_S, to=0)
    last = expr.TypeReduce().ref_id("B").expression("A").reducer("last")
    limit = expr.ExprTypeThresholdConditionsEvaluator().type("gt").params([above])
    test = expr.TypeThreshold().ref_id("C").expression("B")
    test.conditions([expr.ExprTypeThresholdConditions().evaluator(limit)])
    steps = [
        alerting.Query("A").datasource_uid(UID).relative_time_range(window).model(query(text)),
        alerting.Query("B").datasource_uid(_EXPRESSION).model(last),
        alerting.Query("C").datasource_uid(_EXPRESSION).model(test),
    ]
    rule = alerting.Rule(title).uid(f"ibtestbed-{name}").queries(list(steps)).condition("C").for_val(wait)
    return rule.no_data_state("OK").exec_err_state("Error").annotations({"summary": summary})


def rules() -> list[model.Rule]:
    outside_campaigns = "\"phase\" = 'detected' AND \"run\" = ''"
    found = f'SELECT count("text") FROM "event" WHERE {outside_campaigns} AND $timeFilter GROUP BY "kind"'
    made = [
        _rule("down", "Port down", _of_ports('1 - last("up")', "\"peer\" != '' AND "), 0, f"{_PLACE} is down", "1m"),
        _rule("flap", "Link flapping", _rise(("link_downed_counter",)), 1, f"{_PLACE} went down twice or more"),
        _rule(
            "slow",
            "Link slower than it was",
            _of_ports('max("rate") - last("rate")', '"up" = 1 AND '),
            0,
            f"{_PLACE} has slowed",
        ),
        _rule("errors", "Bit errors", _rise(COUNTERS["bit_errors"]), 9, f"{_PLACE} counts errors"),
        _rule("discards", "Discards", _rise(COUNTERS["discards"]), 99, f"{_PLACE} discards packets"),
        _rule("pkey", "P_Key mismatch", _rise(COUNTERS["pkey_mismatch"]), 0, f"{_PLACE} refuses a P_Key"),
        _rule("saturated", "Saturated counter", _of_ports('last("saturated")'), 0, f"A counter of {_PLACE} is full"),
        _rule("found", "The monitor has a finding", found, 0, "{{ $labels.kind }}; see the dashboard Fabric health"),
    ]
    return [rule.build() for rule in made]
