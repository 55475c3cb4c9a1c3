"""Templates in which every name stays text."""

from functools import cache

import jinja2
from pydantic_core import to_json

from ibtestbed import units


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"seconds": units.show_seconds, "share": units.show_share, "rate": units.show_rate}
    environment.filters["figure"] = units.show_figure
    # Charts are mostly floats, which the standard library is slow to write.
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value).decode()
    return environment.get_template(name)
