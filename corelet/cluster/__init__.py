"""Allocations from real Nomad servers, over the protocol that their own clients speak."""
