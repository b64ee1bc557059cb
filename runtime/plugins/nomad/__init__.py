"""Runs the driver plugins that are written for Nomad, each as one more `Driver`.

Only an agent that has such a plugin imports this, and with it `h2` and `protobuf`.
"""

from corelet.runtime.plugins.nomad._describe import describe_binary

__all__ = ["describe_binary"]
