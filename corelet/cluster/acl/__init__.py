"""Finds out from the servers what a Nomad ACL token may do on this node."""

from corelet.acl import EVERYTHING, AclUnavailableError, Permissions, TokenError
from corelet.cluster.acl._acl import TTL_S, Acl
