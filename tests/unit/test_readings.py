from ibtestbed.fabric.readings import Link, increase, parse_counters, parse_links, parse_tables


def test_counters_are_named_in_snake_case_and_data_is_in_bytes():
    text = """\
# Port extended counters: Lid 2 port 1 (CapMask: 0x1300 CapMask2: 0x0000000)
PortSelect:......................1
CounterSelect:...................0x0000
PortXmitData:....................18446744073709551615
PortRcvPkts:.....................22
# Port counters: Lid 2 port 6 (CapMask: 0x1300)
VL15Dropped:.....................3
QP1Dropped:......................4
LinkDownedCounter:...............1
perfquery: iberror: failed: perfextquery
"""
    assert parse_counters(text) == {
        1: {"port_xmit_data": 4 * (2**64 - 1), "port_rcv_pkts": 22},
        6: {"vl15_dropped": 3, "qp1_dropped": 4, "link_downed_counter": 1},
    }


def test_links_up_and_down():
    text = """\
0x0000000000000010 "    leaf "a"      2    1[  ] ==( 4X        53.125 Gbps Active/  LinkUp)==>  0x21  6  1[  ] "n" ( )
0x0000000000000010 "    leaf "a"      2    2[  ] ==(                Down/Disabled)==>             [  ] "" ( )
"""
    assert parse_links(text) == {
        (16, 1): Link(2, "Active", "LinkUp", 200),
        (33, 1): Link(6, "Active", "LinkUp", 200),
        (16, 2): Link(2, "Down", "Disabled", 0),
    }


def test_tables():
    text = """\
Unicast lids [0x0-0xe] of switch DR path slid 0; dlid 0; 0,1 guid 0x0000000000000010 (leaf):
  Lid  Out   Destination
0x0001 006
0x000a 012
2 valid lids dumped
"""
    assert parse_tables(text) == {16: {1: 6, 10: 12}}


def test_a_counter_that_fell_was_reset():
    assert (increase(10, 25), increase(10, 4)) == (15, 4)
