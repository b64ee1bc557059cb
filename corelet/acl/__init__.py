"""Nomad's ACLs: what policies allow, on either kind of node, and a lone host's own tokens."""

from corelet.acl._capabilities import NAMESPACE_CAPABILITIES
from corelet.acl._host_acl import ANONYMOUS, HostAcl, NewToken
from corelet.acl._permissions import (
    EVERYTHING,
    AclUnavailableError,
    Level,
    Permissions,
    Section,
    TaskScope,
    TokenError,
)
from corelet.acl._policy import parse_rules
from corelet.acl._records import JobBinding, Policy, Role, Token
