"""What the servers ask of this node for their users, and who may ask for what."""

from corelet.cluster.calls._calls import Calls
from corelet.cluster.calls._needs import authorise
from corelet.cluster.calls._single import NodeControls

__all__ = ["Calls", "NodeControls", "authorise"]
