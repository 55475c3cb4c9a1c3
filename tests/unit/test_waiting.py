"""The twin's estimate of how long a full queue holds back the ports that feed it."""

from ibtestbed.fabric.topology import Port
from ibtestbed.labs.emulation.waiting import Load, waited_shares

MOST, QUEUE = 2_000_000, 20_000
FULL, ONE, OTHER = (Port("leaf1", number) for number in (1, 2, 3))


def load(received=0.0, sent=0.0, queued=0, limit=1.0):
    """The traffic and the limit on sending are shares of the cable's rate."""
    return Load(round(received * MOST), round(sent * MOST), queued, MOST, limit * MOST)


def test_ports_that_share_a_full_one_wait_all_the_time():
    loads = {FULL: load(sent=1, queued=QUEUE), ONE: load(received=0.5), OTHER: load(received=0.5)}
    assert waited_shares(loads) == {ONE: 1, OTHER: 1}


def test_a_port_that_feeds_a_slower_one_waits_all_the_time():
    loads = {FULL: load(sent=0.1, queued=QUEUE, limit=0.1), ONE: load(received=0.1)}
    assert waited_shares(loads) == {ONE: 1}


def test_a_ring_that_fills_its_links_waits_only_for_a_burst():
    loads = {FULL: load(1, 1, QUEUE), ONE: load(0.97, 0.97), OTHER: load(1, 1)}
    assert waited_shares(loads) == {ONE: 0.01, OTHER: 0.01}


def test_a_queue_whose_port_has_had_pauses_is_one_burst():
    loads = {FULL: load(sent=0.6, queued=QUEUE), ONE: load(received=0.3), OTHER: load(received=0.3)}
    assert waited_shares(loads) == {ONE: 0.01, OTHER: 0.01}


def test_neither_acknowledgements_nor_another_switchs_ports_feed_a_queue():
    loads = {FULL: load(sent=1, queued=QUEUE), ONE: load(received=0.02), Port("leaf2", 1): load(received=0.5)}
    assert waited_shares(loads) == {}
