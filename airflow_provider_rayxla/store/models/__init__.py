"""Training runs, their checkpoints, and the aliases that promotion moves."""
