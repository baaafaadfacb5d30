"""Connections to a Ray cluster and to the store."""
