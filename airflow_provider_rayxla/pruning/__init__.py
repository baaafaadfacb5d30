"""Removing from a store what nothing needs any more."""
