"""What a host keeps beside its jobs: services, variables, and the node's own meta."""

from corelet.registry._catalogue import Catalogue
from corelet.registry._locks import Lock, LockedError
from corelet.registry._node_meta import DynamicMeta
from corelet.registry._variables import StaleIndexError, Variables
