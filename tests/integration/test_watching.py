"""`monitor` and `doctor`, on a twin that is broken by hand."""

import gzip
import json
import re
import signal
from contextlib import contextmanager

import pytest

from ibtestbed.fabric.counters import BITS
from ibtestbed.fabric.hardware import DEFAULT_SLOWDOWN
from ibtestbed.telemetry import influx_server
from tests import fabrics
from tests.bench import Bench, TwinBench, eventually, fault, query, with_login

ERRORS = "ibqueryerrors --skip-sl"  # Under ibsim, its query for service levels can crash it.
UPLINK = "ibportstate -D 0,1,1 6 {} >/dev/null"


@pytest.fixture
def twin(tmp_path):
    with TwinBench(tmp_path) as bench:
        bench.call("lab", "up", "--sweep-on-change")
        bench.url = bench.influx_url()
        yield bench


def sh(twin, script, host="sm1"):
    return twin.on(host, "sh", "-ec", script)


def doctor(bench, *options):
    process = bench.start("doctor", "--json", *options)
    findings = json.loads(bench.finish(process, code=None))["findings"]
    assert process.returncode == bool(findings)
    assert all(each["evidence"] and each["advice"] for each in findings)
    return [(each["kind"], *each["where"]) for each in findings]


def last(twin, field, port, condition=""):
    node, number = port.split(":")
    rows = query(twin.url, f"SELECT last({field}) FROM ib_port WHERE node = '{node}' AND port = '{number}' {condition}")
    return rows[0]["last"] if rows else None


@contextmanager
def monitoring(twin, *options):
    monitor = twin.start("monitor", "--interval", "100ms", *options)
    assert "Sweeping by" in monitor.stdout.readline()
    yield monitor
    monitor.terminate()
    twin.said = twin.finish(monitor, code=130)


def test_both_collectors_read_what_perfquery_prints_and_no_point_is_lost_at_exit(twin):
    sh(twin, f"{UPLINK.format('disable')}; until ibtwin status | grep -q Down/Disabled; do :; done")
    stored = {}
    for collector in ("mad", "perfquery"):
        before = int(re.search(r"PortRcvData:\.+(\d+)", sh(twin, "perfquery -x 2 5"))[1])
        twin.call("monitor", "--collector", collector, "--for", "0s")
        after = int(re.search(r"PortRcvData:\.+(\d+)", sh(twin, "perfquery -x 2 5"))[1])
        assert 4 * before <= last(twin, "port_rcv_data", "leaf1:5") <= 4 * after
        rows = query(twin.url, "SELECT * FROM ib_port GROUP BY * ORDER BY time DESC LIMIT 1")
        stored[collector] = {
            (row["node"], row["port"]): [row[key] for key in ("peer", "state", "rate", "link_downed_counter")]
            for row in rows
        }
    assert stored["mad"] == stored["perfquery"]
    assert len(stored["mad"]) == 28
    assert stored["mad"]["leaf1", "6"] == ["spine2", "Down", 0, 1]
    assert stored["mad"]["node3", "2"] == ["leaf1", "Active", 200, 0]


def test_a_switch_with_errors_is_read_port_by_port_and_a_clean_one_has_every_counter_too(twin):
    sh(twin, f"{UPLINK.format('disable')}; until ibtwin status | grep -q Down/Disabled; do :; done")
    twin.call("monitor", "--collector", "mad", "--for", "0s")
    rows = query(twin.url, "SELECT * FROM ib_port GROUP BY * ORDER BY time DESC LIMIT 1")
    downed = {f"{row['node']}:{row['port']}": row["link_downed_counter"] for row in rows}
    assert {port.partition(":")[0] for port, count in downed.items() if count} == {"leaf1", "spine2"}
    assert sorted(downed.values()) == [0] * 26 + [1] * 2
    assert None not in [row[name] for row in rows for name in BITS]


def test_doctor_names_one_cause_live_and_from_what_the_tools_print(twin):
    def save(*tools):
        return [f"--from={twin.write(f'{n}.txt', sh(twin, f'{tool} || true'))}" for n, tool in enumerate(tools)]

    listing = twin.write("before.txt", sh(twin, "ibnetdiscover"))
    assert doctor(twin, "--for", "1s") == []
    for form in ("iblinkinfo", "iblinkinfo -l", "ibnetdiscover -p"):
        shown = json.loads(twin.call("fabric", "--json", *save(form)))
        assert (len(shown["switches"]), [cable["rate"] for cable in shown["cables"]]) == (4, ["4xHDR"] * 14)
    assert doctor(twin, *save("iblinkinfo", ERRORS, "sminfo", "ibstat", "perfquery 2 1", "ibroute 2")) == []

    sh(twin, UPLINK.format("disable"))
    assert doctor(twin, "--for", "1s") == [("link_down", "leaf1:6", "spine2:1")]
    assert doctor(twin, *save("iblinkinfo")) == [("link_down", "leaf1:6")]
    assert doctor(twin, "--from", listing, *save("iblinkinfo", ERRORS)) == [("link_down", "leaf1:6", "spine2:1")]

    sh(twin, f"{UPLINK.format('on')}; ibportstate -D 0,1,1 2 width 1 reset >/dev/null")
    eventually(lambda: "14 of 14 Active" in (status := twin.status()) and "50 Gb/s" in status)
    assert doctor(twin, "--for", "1s") == doctor(twin, *save("ibnetdiscover")) == [("slow_link", "leaf1:2", "node2:1")]

    # The host that it looks from first is on this switch.
    sh(twin, "for port in 3 1 2; do ibportstate -t 50 -D 0,1,2,5 $port disable >/dev/null || true; done", "sm2")
    assert doctor(twin, "--for", "1s") == [("slow_link", "leaf1:2", "node2:1"), ("switch_down", "spine1")]


@pytest.mark.slow
@pytest.mark.alone
def test_the_twin_counts_waiting_in_the_tick_that_its_run_records(twin):
    jam = fault("congestion", "node1", at="1s", duration="3s", load="100%")
    twin.finish(twin.start_run({"jam": [jam]}, steps=140))
    trial = twin.trials()["jam"]
    assert "congestion" in {each["kind"] for each in trial["detections"]}
    samples = [
        each for each in twin.lines(int(trial["id"][:3]), "counters.jsonl") if "port_xmit_wait" in each["counters"]
    ]
    [tick_s] = {each["tick_s"] for each in samples}
    assert tick_s * 1e9 == pytest.approx(0.32)
    assert 1.5 < max(each["counters"]["port_xmit_wait"] for each in samples) * tick_s * DEFAULT_SLOWDOWN < 10


def test_the_monitor_follows_a_dead_host_a_reset_and_a_new_lid_and_resets_only_when_asked(twin):
    flood = 'ibtwin wire add x node1:1 loss=1 direction=out; python3 -c "import socket; s = socket.socket(2, 2)\n'
    flood += "for _ in range(70000): s.sendto(b'', ('node2-ib0', 9))\"; ibtwin wire remove x"
    with monitoring(twin):
        sh(twin, "ibtwin adapter remove node4")
        eventually(lambda: last(twin, "state", "node4:1", "AND peer = 'leaf2'") == "Down")
        eventually(lambda: query(twin.url, "SELECT text FROM event WHERE kind = 'node_down' AND target = 'node4'"))
        sh(twin, flood, "node1")
        eventually(lambda: last(twin, "port_rcv_errors", "leaf1:1") == 65535)
        assert last(twin, "saturated", "leaf1:1") == 1

        sent = last(twin, "port_xmit_data", "node1:1")
        sh(twin, "ibtwin opensm kill sm2; ibtwin opensm kill sm1")
        swap = "sed -i 's/ 0x0006 0x0006/ @/; s/ 0x0007 0x0007/ 0x0006 0x0006/; s/ @/ 0x0007 0x0007/'"
        sh(twin, f"{swap} /run/twin/opensm/sm1/guid2lid; ibtwin opensm restore sm1")
        eventually(lambda: "Base lid: 7" in sh(twin, "ibstat", "node1"))
        sh(twin, "perfquery -x -R 3 1")
        count = query(twin.url, "SELECT count(up) FROM ib_port")[0]["count"]
        eventually(lambda: query(twin.url, "SELECT count(up) FROM ib_port")[0]["count"] > count + 10 * 28)
    series = query(twin.url, "SELECT port_xmit_data AS sent FROM ib_port WHERE node = 'node1' AND port = '1'")
    assert series == sorted(series, key=lambda row: row["sent"]), "it never took node2's counters for node1's"
    assert last(twin, "port_xmit_data", "node1:1") > sent > last(twin, "port_xmit_data", "node2:1")
    found = set(re.findall(r"detected: (\w+)", twin.said))
    assert {"node_down", "bit_errors", "saturated_counter"} <= found
    assert found.isdisjoint({"blackhole", "link_flap"})

    assert "65535" in sh(twin, "perfquery 2 1")
    twin.call("monitor", "--for", "0s", "--reset-saturated")
    assert re.search(r"PortRcvErrors:\.+0\n(?s:.*)PortRcvPkts:\.+[1-9]", sh(twin, "perfquery 2 1"))


def test_an_outage_of_influxdb_loses_no_sweep_even_across_a_restart(twin, monkeypatch):
    monkeypatch.setenv("IBTESTBED_HOME", twin.env["IBTESTBED_HOME"])
    server = influx_server.find()
    twin.env |= {"IBTESTBED_INFLUX_URL": server.url, "IBTESTBED_INFLUX_TOKEN": server.token}
    spool = twin.folder / "home/monitor/spool"
    with monitoring(twin):
        assert "Another monitor" in twin.call("monitor", code=3)
        twin.processes("influxd run")[0].send_signal(signal.SIGTERM)
        eventually(lambda: len(list(spool.iterdir())) > 2)
    waiting = int(re.search(r"([\d,]+) points wait", twin.said)[1].replace(",", ""))
    eventually(lambda: not influx_server.find())
    assert influx_server.start_private(tethered=False) == server
    # The server may have kept the batch that it died on, and then gets it twice.
    times = [line.split()[-1] for file in spool.iterdir() for line in gzip.decompress(file.read_bytes()).splitlines()]
    twin.call("monitor", "--for", "0s")
    span = f"time >= {min(map(int, times))} AND time <= {max(map(int, times))}"
    assert query(twin.url, f"SELECT count(up) FROM ib_port WHERE {span}")[0]["count"] == len(times) == waiting
    assert not list(spool.iterdir())


def test_sysfs_needs_no_root_and_keeps_the_counters_that_can_be_read(tmp_path, monkeypatch):
    files = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    files |= {"counters/port_xmit_data": "1000", "counters/link_downed": "255", "counters/symbol_error": "N/A (no PMA)"}
    for device, layer in [("mlx5_0", "InfiniBand"), ("mlx5_1", "Ethernet")]:
        for name, text in (files | {"hw_counters/packet_seq_err": "7", "link_layer": layer}).items():
            (file := tmp_path / f"class/infiniband/{device}/ports/1/{name}").parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")
    # Reading this fails with EINVAL.
    (tmp_path / "class/infiniband/mlx5_0/ports/1/counters/port_rcv_errors").symlink_to("/proc/self/clear_refs")
    listed = fabrics.ibstat({"mlx5_0": 1}) + fabrics.ibstat({"mlx5_1": 2}).replace("InfiniBand", "Ethernet")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ibstat").write_text(f"#!/bin/sh\ncat <<'END'\n{listed}END\n")
    (tmp_path / "bin/ibstat").chmod(0o755)
    script = 'mount --bind "$0/class" /sys/class && PATH="$0/bin:$PATH" exec unshare --user --map-user=1000 "$@"'
    monkeypatch.setenv("IBTESTBED_HOME", str(tmp_path / "server"))
    enter = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with influx_server.standing_or_throwaway() as server, Bench(tmp_path, enter) as host:
        host.env |= {"IBTESTBED_INFLUX_URL": server.url, "IBTESTBED_INFLUX_TOKEN": server.token}
        assert "Sweeping by sysfs" in host.call("monitor", "--local", "--for", "0s")
        [row] = query(with_login(server.url, server.token), "SELECT * FROM ib_port")
        assert [kind for kind, _ in doctor(host, "--local", "--for", "1s")] == ["saturated_counter"]
    assert (row["rate"], row["port_xmit_data"], row["packet_seq_err"], row["saturated"]) == (400, 4000, 7, 1)
    assert row.keys().isdisjoint({"symbol_error_counter", "port_rcv_errors", "peer"})


@pytest.mark.slow
def test_on_a_cluster_a_host_with_no_port_is_left_out_and_a_new_cable_is_learnt(cluster, tmp_path):
    cluster.on(
        "sm1", "sh", "-c", f"{UPLINK.format('disable')}; until ibtwin status | grep -q Down/Disabled; do :; done"
    )
    with cluster.bench(tmp_path) as bench:
        inventory = cluster.inventory("student", ("node1", "node2", "jump"))
        bench.write("hosts.yml", inventory)
        said = bench.call("doctor", "-i", "hosts.yml", "--for", "1s", code=1)
        assert "jump is left out: it has no InfiniBand port (in Ethernet mode" in said
        assert "link_down at leaf1:6: leaf1:6 is Down/Disabled" in said
        assert "Judged by the collector `perfquery`" in said

        monitor = bench.start("monitor", "-i", "hosts.yml")
        assert any("Sweeping by perfquery" in line for line in monitor.stdout)
        scans = len(cluster.tool_calls("ibnetdiscover"))
        cluster.on("sm1", "sh", "-c", UPLINK.format("on"))
        eventually(lambda: len(cluster.tool_calls("ibnetdiscover")) > scans)
        swept = len(cluster.tool_calls("sminfo"))
        eventually(lambda: len(cluster.tool_calls("sminfo")) > swept + 2)
        cluster.on("sm1", "sh", "-c", UPLINK.format("disable"))
        assert any(re.search(r"detected: link_\w+ at leaf1:6 - spine2:1", line) for line in monitor.stdout)
        monitor.terminate()
        bench.finish(monitor, code=130)
    assert not cluster.tool_calls(r" jump (?!\w+ -V)| -[rR] ")
