"""QEMU's command lines."""

import contextlib
import os
import subprocess
from pathlib import Path

from ibtestbed.labs.vm import layout

_COMMON = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-kernel", "vmlinuz"]
_KVM = ["-accel", "kvm", "-cpu", "host"]
_EMULATED = ["-accel", "tcg", "-cpu", "Westmere"]  # Vector instructions are slower to emulate than to do without.


def kvm_works(image: Path) -> bool:
    """/dev/kvm can open and still run nothing, so only a real boot tells. This one has no disk, and ends at once."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    argv = [*_COMMON, *_KVM, "-no-reboot", "-serial", "stdio", "-append", "console=ttyS0 panic=-1"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        trial = subprocess.run(argv, cwd=image, stdin=subprocess.DEVNULL, capture_output=True, timeout=8, check=False)
        return b"Kernel panic" in trial.stdout
    return False


def guest_command(guest: str, kvm: bool) -> list[str]:
    """To be run in the image's folder. What a guest writes lasts through its reboots, and ends with QEMU."""
    kernel = f"root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 panic=1 systemd.hostname={guest}"
    kernel += " mitigations=off norandmaps"  # QEMU translates a library again at each new address.
    argv = [*_COMMON, *(_KVM if kvm else _EMULATED), "-m", "2G", "-initrd", "initrd", "-append", kernel]
    argv += ["-serial", "stdio", "-device", "virtio-rng-pci"]
    argv += ["-drive", "file=root.img,format=raw,if=virtio,snapshot=on"]
    argv += ["-drive", "file=python.img,format=raw,if=virtio,readonly=on"]
    for network, tap in enumerate(layout.taps(guest)):
        # With no offload, the counters see packets of the size that a cable carries.
        argv += ["-netdev", f"tap,id=n{network},ifname={tap},script=no,downscript=no,vnet_hdr=off"]
        mac = f"52:54:00:00:{network:02x}:{layout.number(guest):02x}"
        argv += ["-device", f"virtio-net-pci,netdev=n{network},mac={mac},romfile="]
    return argv
