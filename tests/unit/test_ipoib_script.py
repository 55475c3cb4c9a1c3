"""The IPoIB role's script, against a stand-in for `ip` and for sysfs, since no IPoIB interface can be had."""

import subprocess

import pytest

from ibtestbed import paths
from tests.packages import write_files

SCRIPT = paths.DATA / "roles/ibtestbed_ipoib/files/ibtestbed-ipoib"
IP = """#!/bin/sh
case $* in *show*ib0) echo "3: ib0    inet 10.1.0.1/24 scope global" ;; *show*) ;; *) echo "$*" >&2 ;; esac
"""


@pytest.mark.parametrize(
    ("arguments", "commands"),
    [
        ("ib0 - 10.1.0.1/24 datagram 2044", []),
        ("ib0 - 10.1.0.11/24 - -", ["address add 10.1.0.11/24 dev ib0"]),
        (
            "ib0 - - connected 65520",
            [
                "link set ib0 down",
                "link set ib0 type ipoib mode connected",
                "link set ib0 up",
                "link set ib0 mtu 65520",
            ],
        ),
        (
            "ibp216s0f0np0 8010 10.2.0.1/24 - -",
            [
                "link add link ibp216s0f0np0 name ibp216s0f0.8010 type ipoib pkey 0x8010",
                "link set ibp216s0f0.8010 up",
                "address add 10.2.0.1/24 dev ibp216s0f0.8010",
            ],
        ),
    ],
)
@pytest.mark.parametrize("check", [False, True])
def test_only_what_differs_is_changed(tmp_path, arguments, commands, check):
    write_files(tmp_path, {"bin/ip": IP, "net/ib0/mode": "datagram", "net/ib0/mtu": "2044", "net/ib0/flags": "0x1003"})
    inside = 'mount --bind net /sys/class/net && exec sh "$@"'
    argv = ["unshare", "-rmn", "sh", "-c", inside, "sh", SCRIPT, *(["--check"] if check else []), *arguments.split()]
    done = subprocess.run(argv, cwd=tmp_path, env={"PATH": f"{tmp_path}/bin:/usr/bin"}, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"change: ip {command}" for command in commands]
    assert (done.returncode, done.stderr.splitlines()) == (0, [] if check else commands)
