"""Importing the user's archived code, building their objects, and loading a model."""
