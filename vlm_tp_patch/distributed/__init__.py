"""Collectives, and the protocol that keeps a failure on one rank from hanging its peers."""
