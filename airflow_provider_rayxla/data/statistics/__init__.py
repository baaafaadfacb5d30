"""The statistics of columns."""
