"""The shipped fault kinds."""

from ibtestbed.faults import links, nodes, packets, subnet
from ibtestbed.faults.base import Fault
from ibtestbed.faults.congestion import Congestion
from ibtestbed.faults.drain import Drain
from ibtestbed.faults.partition import Partition

KINDS: dict[str, type[Fault]] = {
    "link_down": links.LinkDown,
    "link_flap": links.LinkFlap,
    "switch_down": links.SwitchDown,
    "partition": Partition,
    "link_degrade": links.LinkDegrade,
    "sm_down": subnet.SmDown,
    "pkey_revoke": subnet.PkeyRevoke,
    "bit_errors": packets.BitErrors,
    "corruption": packets.Corruption,
    "packet_loss": packets.PacketLoss,
    "blackhole": packets.Blackhole,
    "latency": packets.Latency,
    "bandwidth_limit": packets.BandwidthLimit,
    "congestion": Congestion,
    "silent_corruption": nodes.SilentCorruption,
    "node_down": nodes.NodeDown,
    "node_pause": nodes.NodePause,
    "hca_reset": links.HcaReset,
    "drain": Drain,
}
