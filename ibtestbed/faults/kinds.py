"""The fault kinds that a campaign can name."""

from ibtestbed.faults.base import Fault
from ibtestbed.faults.link_down import LinkDown
from ibtestbed.faults.packet_loss import PacketLoss

KINDS: dict[str, type[Fault]] = {"link_down": LinkDown, "packet_loss": PacketLoss}
