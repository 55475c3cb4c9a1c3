"""A run shuffles its scenarios. A test in which one must follow another chooses its campaign's seed here."""

import itertools
from dataclasses import replace

from tests import madeup


def seed_for_order(*titles):
    """The first seed with which the first repeat runs these in this order. A swept scenario's title has its point."""
    plan = madeup.plan()
    trials = [replace(plan.trials[1], id=title, scenario=title) for title in titles]
    return next(
        seed for seed in itertools.count(1) if replace(plan, shuffle_seed=seed).in_running_order(trials) == trials
    )
