"""What the cluster lab says, and leaves alone, when something is lacking or not allowed."""

import re
from contextlib import closing

import pytest

from tests.bench import fault
from tests.sshcluster import PASSWORD, SshCluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(SshCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.fixture
def bench(cluster, tmp_path):
    with cluster.bench(tmp_path) as bench:
        yield bench
    assert not cluster.tool_calls(r"ibportstate (?!-V)")
    assert not [path for node in ("node1", "node2") for path in cluster.disk(node).glob("*/ibtestbed*")]
    assert not bench.out.exists()


def attempt(bench, inventory, target="node1", options=("--yes",), code=2, typed=None):
    run = bench.start_run({"cut": [fault(target=target)]}, ["-i", bench.write("hosts.yml", inventory), *options])
    return bench.finish(run, code, typed)


@pytest.mark.parametrize("command", [["run", "demo"], ["verify"], ["provision"], ["recover"]], ids=lambda c: c[0])
def test_an_unreachable_host_is_named(cluster, bench, command):
    inventory = cluster.inventory("admin", ["node1"], ansible_become=True, ansible_become_password=PASSWORD)
    inventory["compute"]["hosts"]["lost"] = {"ansible_host": "10.0.0.2", "ansible_port": 2222}
    output = bench.call(*command, "-i", bench.write("hosts.yml", inventory), code=3)
    assert re.search(r"error: lost: it is unreachable \(.*port 2222: Connection refused\)", output)


def test_a_host_with_no_infiniband_port_is_named(cluster, bench):
    output = attempt(bench, cluster.inventory("student", ["node1", "jump"]), code=3)
    assert "error: jump: it has no InfiniBand port (in Ethernet mode: mlx5_0:1)" in output
    assert not cluster.tool_calls(" jump .* -C ")


def test_a_host_with_no_sudo_is_named(cluster, bench):
    inventory = cluster.inventory("student")
    inventory["compute"]["hosts"]["node2"] = {"ansible_user": "guest"}
    assert "node2: guest has no sudo for ibnetdiscover" in attempt(bench, inventory, "node2", code=3)
    assert "node2: guest has no sudo (" in bench.call("provision", "-i", "hosts.yml", code=3)


def test_a_target_outside_the_allow_list_is_refused(cluster, bench):
    output = attempt(bench, cluster.inventory("student"), "leaf1")
    assert "campaign.yml, line 1: 'leaf1' takes in leaf1:3 - node3:2, which the inventory does not allow" in output


def test_a_fault_on_the_ssh_path_is_refused(cluster, bench):
    inventory = cluster.inventory("student")
    over_ipoib = {"ansible_host": "10.1.0.1", "ansible_ssh_extra_args": "-o ProxyJump=student@node3"}
    inventory["compute"]["hosts"]["node1"] = over_ipoib
    assert "the SSH path of node1 runs over it" in attempt(bench, inventory)


@pytest.mark.parametrize(("typed", "message"), [("n\n", "Nothing was touched"), ("", "--yes answers for you")])
def test_run_shows_the_blast_radius_and_asks(cluster, bench, typed, message):
    output = attempt(bench, cluster.inventory("student", ibtestbed_allow="leaf1"), "leaf1:3", (), typed=typed)
    assert "Hosts outside the inventory LOSE A CABLE: node3" in output
    assert message in output


def test_provision_starts_no_rival_to_a_subnet_manager_that_is_not_its_own(cluster, bench):
    inventory = cluster.inventory("admin") | {"subnet_managers": {"hosts": {"node1": None}}}
    managers = cluster.processes("opensm")
    options = ["-i", bench.write("hosts.yml", inventory), "--role", "opensm", "--limit", "node1", "-K"]
    output = bench.call("provision", *options, typed=f"{PASSWORD}\n")
    assert "a subnet manager that is not in this inventory (0x200000000400101)" in output
    assert "Nothing changed" in output
    assert cluster.processes("opensm") == managers


def test_verify_over_a_password_login_finds_the_clock_that_is_off(cluster, bench):
    inventory = cluster.inventory(
        "admin", ansible_become=True, ansible_become_password=PASSWORD, ansible_password=PASSWORD
    )
    inventory["all"]["vars"] |= {"ansible_ssh_extra_args": "-o PubkeyAuthentication=no", "ibtestbed_rate_gbps": 400}
    output = bench.call("verify", "-i", bench.write("hosts.yml", inventory), code=1)
    assert re.search(r"node2, clock: \+(2\.0|1\.9)\d+ s from the others. Run", output)
    assert "node1, port rate: 104 Gb/s, not 400" in output
    for check in ("port state", "one master", "IPoIB", "clock"):
        assert re.search(rf"node1 +{check} +ok", output)
