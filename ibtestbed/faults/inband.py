"""Chooses the hosts and routes for commands that travel over the very fabric that they break."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ibtestbed.fabric.routes import Route, directed_routes, route_into
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Port
from ibtestbed.faults.base import Ends, Fault, Ground, Site


def sites_in_band(fault: Fault, ground: Ground, ends: Ends) -> list[Site]:
    cables = [ground.topology.cable_at[end] for end in ends]

    def hosts_under(scope: Scope) -> set[str]:
        return {site.host for site in _sites(replace(ground, scope=scope), cables) or ()}

    if sites := _sites(ground, cables):
        return sites
    scope = ground.scope
    if needed := hosts_under(replace(scope, powerless={})) & set(scope.powerless):
        raise fault.no_rights({host: scope.powerless[host] for host in needed})
    if needed := hosts_under(replace(scope, powerless={}, one_way={})) & set(scope.one_way):
        host = min(needed)
        raise ValueError(
            f"{fault.target!r} could not be undone: on {host}, {scope.one_way[host]}. Upgrade it, or add the "
            "cable's switch port to ibtestbed_allow, so that another host can cut it there"
        )
    raise ValueError(
        f"no host could reach {fault.target!r} to undo this fault, since it or an overlapping one cuts the way "
        "there; keep cuts apart in time, or name single cables"
    )


def _sites(ground: Ground, cables: Sequence[Cable]) -> list[Site] | None:
    """From one host if that can be done. Otherwise each cable has its own, as when hosts may touch no switch."""
    if sites := _from_one_host(ground, cables, ground.also_cut):
        return sites
    each = [_from_one_host(ground, [cable], {*ground.also_cut, *cables}) for cable in cables]
    return [site for sites in each for site in sites or ()] if all(each) else None


def _from_one_host(ground: Ground, cables: Sequence[Cable], also_cut: Collection[Cable]) -> list[Site] | None:
    able = [host for host in ground.topology.operators if host not in {*ground.scope.powerless, *ground.absent}]
    able.sort(key=lambda host: host in ground.scope.unreliable)
    return next(filter(None, (staged(ground, host, cables, also_cut) for host in able)), None)


def staged(ground: Ground, host: str, cables: Sequence[Cable], also_cut: Collection[Cable]) -> list[Site] | None:
    """The undo is planned first: from the fabric at its most broken, each stage restores the cables within reach."""
    topology, scope = ground.topology, ground.scope
    barred = topology.rails(host) if host in scope.one_way else ()

    def may_change(port: Port) -> bool:
        pin = ground.pins.get(topology.cable_at[port])
        return scope.may_change(port) and port not in barred and (not pin or (pin.host, pin.port) == (host, port))

    own = {port: Route(port, (0,)) for port in topology.senders(host)}
    sites: list[Site] = []
    down = list(cables)
    while down:
        routes = directed_routes(topology, host, {*down, *also_cut})
        stage = sites[-1].stage + 1 if sites else 0
        ways = {end: way for c in down for end in c if may_change(end) and (way := own.get(end, routes.get(end.node)))}
        nearest = [min(filter(ways.get, c), key=lambda end: len(ways[end].hops), default=None) for c in down]
        if not any(nearest):
            return None
        sites += [Site(end, stage, ways[end].hops, ways[end].via, host) for end in nearest if end]
        down = [cable for cable, end in zip(down, nearest, strict=True) if not end]
    return sites


def route_to(ground: Ground, host: str, port: Port) -> Route | None:
    return route_into(ground.topology, host, directed_routes(ground.topology, host, ground.also_cut), port)
