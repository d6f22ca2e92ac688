"""The hub process's actors. They are imported lazily, so a daemon with no hub never loads them."""

from corral.actors.runtime.event_loop import ProcessSpec
from corral.protocol.messages.base import HUB, UPLINK
from corral.protocol.storage.home import Home
lazy from corral.actors.hub.host import HostMachine
lazy from corral.actors.hub.listener import Listener
lazy from corral.actors.hub.revocation import Revocation
lazy from corral.actors.hub.uplink import Uplink


def build_hub_spec(home: Home) -> ProcessSpec:
    return ProcessSpec(
        "hub",
        {"host": lambda name: HostMachine(name), "recall": lambda name: Revocation(name)},
        {
            HUB: lambda context: Listener(context, home),
            UPLINK: lambda context: Uplink(context, home),
        },
        is_required=lambda: home.hub_members.exists() or home.hub_membership.exists(),
    )
