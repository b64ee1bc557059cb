"""Gives tasks their workload identities, and a socket at which to use them."""
