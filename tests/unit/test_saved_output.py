"""`doctor --from` and `fabric --from`, on output as users save, paste and collect it. All of it is made up."""

import json
import lzma
import re
from itertools import permutations, zip_longest
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ibtestbed.cli.app import app
from ibtestbed.errors import InputError
from tests import fabrics

SAVED = Path(__file__).parents[1] / "saved"
MASTER, STANDBY = (SAVED / "master-then-standby.txt").read_text().splitlines(keepends=True)
SUMMARY = (
    "## Summary: 9 nodes checked, 1 bad nodes found\n##  49 ports checked, {} ports have errors beyond threshold\n"
)


def saved(name):
    file = SAVED / f"{name}.txt"
    return file.read_text() if file.exists() else lzma.decompress((SAVED / f"{name}.txt.xz").read_bytes()).decode()


def errors(*items, guid=0x51, name="oak-sw"):
    lines = "".join(f"   GUID {guid:#x} port {number}: {own}\n" for number, own in enumerate(items, 1))
    return f'Errors for {guid:#x} "{name}"\n{lines}{SUMMARY.format(len(items))}'


def perfquery(heading="Lid 9 port 1", **counts):
    lines = (f"{name}:....{value}\n" for name, value in ({"PortRcvPkts": 1} | counts).items())
    return f"# Port counters: {heading}\n{''.join(lines)}"


def ibstatus(guid, state="4: ACTIVE", physical="5: LinkUp"):
    return (
        f"Infiniband device 'mlx5_0' port 1 status:\n\tdefault gid:\t fe80:0000:0000:0000:0200:5500:0000:{guid:04x}\n"
        f"\tbase lid:\t 0x5\n\tsm lid:\t\t 0x1\n\tstate:\t\t {state}\n\tphys state:\t {physical}\n"
        "\trate:\t\t 200 Gb/sec (4X HDR)\n\tlink_layer:\t InfiniBand\n"
    )


def sysfs(state="4: ACTIVE", physical="5: LinkUp"):
    files = {"state": state, "phys_state": physical, "link_layer": "InfiniBand"}
    return "".join(f"/sys/class/infiniband/mlx5_0/ports/1/{name}:{value}\n" for name, value in files.items())


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


class Cli:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(self.folder / name)

    def call(self, command, *texts, options=()):
        """The exit code, and all that it says."""
        files = [f"--from={self.write(f'{number}.txt', text)}" for number, text in enumerate(texts)]
        result = CliRunner().invoke(app, [command, *files, *options])
        if isinstance(result.exception, InputError):
            return result.exception.exit_code, f"{result.output}{result.exception}"
        assert isinstance(result.exception, SystemExit | None), result.exception
        return result.exit_code, result.output

    def data(self, *texts, command="doctor"):
        return json.loads(self.call(command, *texts, options=["--json"])[1])

    def found(self, *texts):
        code, said = self.call("doctor", *texts, options=["--json"])
        findings = [(each["kind"], *each["where"]) for each in json.loads(said)["findings"]]
        assert code == bool(findings)
        return findings


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.mark.parametrize(
    ("name", "findings"),
    [
        ("same-description", [("bit_errors", "0x0200550000000010:7")]),
        ("quoted", [("bit_errors", "oak-sw:12")]),
        ("ibcheckerrors", [("bit_errors", "lid-6:11")]),
        ("could-be", [("slow_link", "oak-sw:2", "birch:1")]),
        ("many-flaps", [("link_flap", f"oak-sw:{number}") for number in range(1, 9)]),
        ("four-flaps", [("link_flap", f"node{number}/mlx5_0:1") for number in range(1, 5)]),
        ("master-then-standby", []),
        ("cannot-open", []),
        ("virtual-function", [("link_down", "mlx5_2:1")]),
        ("unused-port", []),
        ("timeouts", [("node_down", "0,1,14")]),
        ("ibstat-device-port", [("sm_missing", "mlx5_3:1")]),
        ("guids-blanked", [("link_down", "mlx5_6:1")]),
        ("old-heading", [("slow_link", "oak-old-sw:3", "ash3:1")]),
        ("port-all", [("link_flap", "oak-sw"), ("bit_errors", "oak-sw")]),
        ("no-sm-message", [("sm_missing",)]),
        ("one-line-of-a-switch", []),
        ("lone-slow-host", [("slow_link", "oak-sw:7", "yew:1")]),
    ],
)
def test_a_case_is_judged_alike_however_it_was_passed_on(cli, name, findings):
    text = saved(name)
    assert cli.found(text) == findings
    for margin in ("> ", "> > ", ">>", "    ", "[2031-01-05 10:00:01] "):
        assert cli.found(labelled(margin, text)) == findings, margin
    for encoding in ("utf-16", "utf-8-sig"):
        assert cli.found(text.replace("\n", "\r\n").encode(encoding)) == findings, encoding
    for label in ("login1: ", " 0: ", "[1,0]<stdout>:", "out.txt:", "Jan  5 10:00:01 login1 check[77]: "):
        assert [kind for kind, *_ in cli.found(labelled(label, text))] == [kind for kind, *_ in findings], label


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cannot-open", "sminfo asked no subnet manager"),
        ("unused-port", "mlx5_1:1 has never had a link"),
        ("lone-slow-host", "by design"),
        ("four-flaps", "one of leaf1:1, leaf1:2, leaf1:3, leaf1:4"),
        ("virtual-function", "virtual function"),
        ("timeouts", "0,1,14 did not answer"),
        ("could-be", "Judged: the state of 4 ports.\nNot judged: error counters, subnet managers."),
        ("master-then-standby", "Judged: 2 subnet managers."),
    ],
)
def test_what_is_said_beside_the_findings(cli, name, words):
    assert words in cli.call("doctor", saved(name))[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (saved("ethernet-only"), "they are in Ethernet mode"),
        (sysfs().replace("InfiniBand", "Ethernet"), "they are in Ethernet mode"),
        ("sminfo: iberror: failed: Failed to open '(null)' port '0'", "sminfo asked no"),
        ("Unicast lids [0x0-0xe] of switch Lid 2 guid 0x10 (leaf):\n0x0001 006\n", "forwarding tables: 1"),
        (perfquery(PortXmitData=7), "no port and no subnet manager was judged"),
        (f'Data Counters for 0x51 "a"\n GUID 0x51 port 1: [PortXmitData == 7]\n{SUMMARY.format(0)}', "no port and"),
        (SUMMARY.format(2), "the lines of 2 of them were not read"),
        (errors("[SymbolErrorCounter == 4,400]"), "line 2: GUID 0x51 port 1"),
        (MASTER + labelled("sw a: ", errors("[SymbolErrorCounter == 4400]")), "line 3: sw a:"),
    ],
    ids=["ethernet", "sysfs", "unasked", "routes", "traffic", "counters", "summary", "number", "margin"],
)
def test_no_verdict_is_given_where_nothing_was_judged_or_errors_were_not_read(cli, text, words):
    code, said = cli.call("doctor", text)
    assert (code, words in said, "Findings: none" in said) == (2, True, False)
    assert cli.call("doctor", text, options=["--json"])[0] == 2


@pytest.mark.parametrize(
    "line",
    [
        "2    9[  ] ==( 4X  53.125 Gbps Active/",
        "State: Dwon",
        "sminfo: sm lid 1 sm guid XXXX, activity count 1 priority 0 state 3 SMINFO_MASTER",
        "SymbolErrorCounter:......65535",
        '[7]\t"H-02005500000000xx"[1]\t# "ash" lid 4 4xHDR',
        "ibwarn: [7] print_errors: IB_GSI_PORT_COUNTERS query failed on ash, Lid 4 port 1",
        "pdsh@login: elm: ssh exited with exit code 255",
    ],
)
def test_a_line_that_is_not_understood_or_tells_of_a_failure_is_reported(cli, line):
    assert any(f"0.txt, line 3: {line[:3]}" in note for note in cli.data(f"{MASTER}\n{line}\n")["notes"])


@pytest.mark.parametrize(
    ("sick", "well"),
    [
        (saved("host-ash"), saved("host-birch")),
        tuple(re.sub(r"GUID: 0x\w+", "GUID: ...", saved(name)) for name in ("host-ash", "host-birch")),
        (ibstatus(1, "1: DOWN", "2: Polling"), ibstatus(2)),
        (sysfs("1: DOWN", "2: Polling"), sysfs()),
    ],
    ids=["ibstat", "blanked", "ibstatus", "sysfs"],
)
def test_two_hosts_have_the_same_device_and_are_kept_apart(cli, sick, well):
    assert cli.found(sick, well) == [("link_down", "0.txt/mlx5_0:1")]
    assert cli.found(well, sick) == [("link_down", "1.txt/mlx5_0:1")]
    for hosts in permutations([("ash", sick), ("birch", well)]):
        mixed = zip_longest(*(labelled(f"{host}: ", text).splitlines() for host, text in hosts), fillvalue="")
        assert cli.found("\n".join(line for lines in mixed for line in lines)) == [("link_down", "ash/mlx5_0:1")]
        for heading in ("-------\n{}\n-------\n", "{} | CHANGED | rc=0 >>\n", "[root@{} ~]# ibstat\n", "==> {} <==\n"):
            text = "".join(heading.format(host) + text for host, text in hosts)
            assert cli.found(text) == [("link_down", "ash/mlx5_0:1")]
        assert [kind for kind, _ in cli.found("".join(text for _, text in hosts))] == ["link_down"]


def test_a_port_that_is_read_again_is_one_port_unless_another_host_has_its_guid(cli):
    sick, well = saved("host-ash"), ibstatus(1)
    assert cli.found(sick, well) == []
    assert "were not up at first" in cli.call("doctor", sick, well)[1]
    assert cli.found(labelled("ash: ", sick) + labelled("birch: ", well)) == [("link_down", "ash/mlx5_0:1")]


def test_one_slow_host_among_many(cli):
    text = saved("host-birch")
    hosts = (
        labelled(f"n{n}: ", text.replace("0002", f"000{n}").replace("200\n", "200\n" if n else "100\n"))
        for n in range(4)
    )
    assert cli.found("".join(hosts)) == [("slow_link", "n0/mlx5_0:1")]


def test_a_port_is_unused_only_if_nothing_suggests_a_cable(cli):
    text = saved("unused-port")
    assert cli.found(text) == []
    assert cli.found(text.replace("Disabled", "Polling")) == [("link_down", "mlx5_1:1")]
    assert cli.found(text.replace("65535", "41")) == [("link_down", "mlx5_1:1")]
    assert cli.found(text[text.index("CA 'mlx5_1'") :]) == [("link_down", "mlx5_1:1")], "the host has no other"


def test_a_shared_description_joins_no_two_nodes(cli):
    first, second = errors("[PortRcvErrors == 50]"), errors("[PortXmitWait == 9]", guid=0x52)
    assert cli.found(first, second) == cli.found(second, first) == [("bit_errors", "0x0000000000000051:1")]
    listing = fabrics.listing({0x52: "oak-sw"}, {1: "a HCA-1"}, [(0x52, 1, 1, 1)])
    assert cli.found(listing, first) == [("bit_errors", "0x0000000000000051:1")]
    names = ["--node-name-map", cli.write("map", '0x0200550000000010 "rack 4"')]
    assert "bit_errors at rack-4:7" in cli.call("doctor", saved("same-description"), options=names)[1]
    routed = [perfquery(f"DR path slid 0; dlid 0; 0,{hop} port 1", PortRcvErrors=50 * (hop == 1)) for hop in (1, 2)]
    assert cli.found("".join(routed)) == [("bit_errors", "0.txt/0,1:1")]


def test_nodes_with_no_lid_and_one_description_keep_their_own_cables(cli):
    text = re.sub(r"\b1[12]( +1\[)", r"0\1", re.sub("ash[12]", "host", saved("fdr10")))
    cables = cli.data(text, command="fabric")["cables"]
    assert [(each["a"], each["b"]) for each in cables] == [(f"oak-sw:{n}", f"0x020055000000310{n}:1") for n in (1, 2)]


def test_a_listing_with_no_states_hides_none_that_another_gave(cli):
    links = 'Switch: 0x51 oak:\n 2 1[  ] ==( 4X 53.125 Gbps Initialize/  LinkUp)==>  2 1[  ] "a HCA-1" ( )\n'
    links += ' 2 2[  ] ==(   Down/Disabled)==>   [  ] "" ( )\n'
    listing = fabrics.listing({0x51: "oak"}, {1: "a HCA-1"}, [(0x51, 1, 1, 1)])
    assert cli.found(links, listing) == cli.found(listing, links) == [("link_down", "oak:2"), ("sm_missing", "oak:1")]


def test_the_same_errors_from_two_tools_or_two_hosts_have_not_stopped(cli):
    listing = fabrics.listing({0x51: "oak"}, {1: "a HCA-1"}, [(0x51, 1, 1, 1)]).replace('# "oak"\n', '# "oak" lid 9\n')
    listed, found = errors("[PortRcvErrors == 50]"), [("bit_errors", "oak:1", "a:1")]
    assert cli.found(listing, listed, perfquery(PortRcvErrors=50)) == found
    assert cli.found(listing, labelled("a: ", listed) + labelled("b: ", listed)) == found
    assert "Not rising now: bit_errors at oak:1" in cli.call("doctor", listing, listed, listed)[1]


def test_a_line_of_errors_may_be_folded_and_may_have_its_link(cli):
    assert cli.found(errors("[PortXmitWait == 9]\n[PortRcvErrors == 50]")) == [("bit_errors", "oak-sw:1")]
    link = '\n  Link info:  2  1[  ] ==( 1X 53.125 Gbps Active/  LinkUp)==>  0x21  6  1[  ] "a" (Could be 4X )'
    assert cli.found(errors(f"[PortXmitWait == 9]{link}")) == [("slow_link", "oak-sw:1")]
    assert cli.found(perfquery("Lid 9 port 255", PortRcvErrors=50)) == [("bit_errors", "lid-9")]


def test_the_order_of_the_managers_answers(cli):
    failed = "ibwarn: [7] mad_rpc: _do_madrpc failed; dport (Lid {})\nsminfo: iberror: failed: query\n"
    assert cli.found(MASTER, STANDBY) == cli.found(STANDBY, MASTER) == cli.found(MASTER, failed.format(4)) == []
    assert cli.found(STANDBY) == cli.found(MASTER, failed.format(1)) == [("sm_missing",)]
    for parts in permutations([labelled("ash: ", failed.format(1)), labelled("birch: ", MASTER)]):
        assert cli.found("".join(parts)) == [("sm_missing", "ash")]


def test_a_night_in_which_two_leaves_were_off_and_two_cables_flapped(cli):
    assert cli.found(saved("evening")) == [], "the twin says `Could be 12X` of every link"
    flaps = [("link_flap", "leaf1:1", "node1/mlx5_0:1"), ("link_flap", "leaf5:1", "node1/mlx5_2:1")]
    findings = [*flaps, ("switch_down", "leaf1"), ("switch_down", "leaf5")]
    assert cli.found(saved("evening"), saved("morning")) == cli.found(saved("morning")) == findings


def test_a_single_drop_between_two_readings_is_found(cli):
    before, after = perfquery(LinkDownedCounter=7), perfquery(LinkDownedCounter=8, PortXmitDiscards=40)
    assert cli.found(before, after) == [("link_down", "lid-9:1")]


def test_fabric_knows_fdr10_and_a_switch_with_one_line(cli):
    assert [cable["rate"] for cable in cli.data(saved("fdr10"), command="fabric")["cables"]] == ["4xFDR10"] * 2
    shown = cli.data(saved("one-line-of-a-switch"), command="fabric")
    assert (len(shown["switches"]), shown["adapters"]) == (1, [])
    own = '0x0200550000004001 "  ash mlx5_0"  14  1[  ] ==(   Down/ Polling)==>   [  ] "" ( )\n'
    assert cli.found(own * 2) == [("link_down", "ash:1")]


def test_a_name_map_may_be_utf_16_and_its_unreadable_line_is_named(cli):
    text = '# switches\n0x0200550000003000 "top"\n0x0200550000003101 first\n"second" 0x0200550000003102\n'
    names = ["--node-name-map", cli.write("map", text.encode("utf-16"))]
    code, said = cli.call("fabric", saved("fdr10"), options=names)
    assert (code, "top:1 - first:1" in said, 'map, line 4: "second"' in said) == (0, True, True)
    code, said = cli.call("fabric", saved("fdr10"), options=["--node-name-map", cli.write("map", "\ntop,0x51")])
    assert (code, "map, line 2: top,0x51" in said) == (2, True)


@pytest.mark.parametrize("filler", ["\n", " \t\r\n"])
def test_a_million_blank_lines_are_passed_over(cli, filler):
    """In quadratic time, this would take hours."""
    assert cli.found(saved("host-ash") + filler * 500_000 + ibstatus(2) + filler * 500_000) != []


def test_a_port_that_is_down_in_lines_that_were_not_understood_leaves_no_verdict(cli):
    code, said = cli.call("doctor", ibstatus(1), "CA 'mlx5_1'\n\t\tState: Down\n\t\tPhysical state: Polling\n" + MASTER)
    assert (code, "a port that is not up was not understood" in said) == (2, True)


def test_packets_that_arrive_marked_as_damaged_point_upstream_and_unjudged_counters_are_named(cli):
    data = cli.data(errors("[PortRcvRemotePhysicalErrors == 50000] [VL15Dropped == 9000]"))
    assert [(each["kind"], "upstream" in each["advice"]) for each in data["findings"]] == [("bit_errors", True)]
    assert "vl15_dropped is not judged" in " ".join(data["notes"])
