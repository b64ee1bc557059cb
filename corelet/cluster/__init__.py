"""Allocations from real Nomad servers, over the protocol that their own clients speak."""

from corelet.cluster._cluster import Cluster, ClusterSettings
from corelet.cluster._drain import Drain
from corelet.cluster.allocs._job import read_job
