"""Other libraries' GPU kernels. Each joins the rows of its own format where it is installed.

They are called as vLLM 0.26 calls them. Repacking weights and planning are free, but quantising
activations and sorting slots are timed, as they are for opforge.
"""

from importlib.util import find_spec

from opforge._bench.peers import attention, fp8, gdn, marlin, norm
from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Arguments
from opforge._checks.spec import Peer

ALL: list[Installed] = [*attention.PEERS, *fp8.PEERS, *gdn.PEERS, *marlin.PEERS, *norm.PEERS]


def installed_peers(op: str, arguments: Arguments) -> dict[str, Peer]:
    return {
        peer.name: peer.prepare
        for peer in ALL
        if peer.op == op and peer.takes(arguments) and find_spec(peer.package)
    }
