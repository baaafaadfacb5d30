"""The aliases that promotion moves, its rules, and the files and curves of a run."""
