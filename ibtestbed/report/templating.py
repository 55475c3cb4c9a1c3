"""Templates in which every name stays text."""

from functools import cache

import jinja2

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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)
