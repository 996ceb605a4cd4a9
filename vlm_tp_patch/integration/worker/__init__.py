"""Reaching workers, agreeing among ranks, caches and saved files."""
