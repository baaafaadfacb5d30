"""A checkpoint as a usable model: loading it, and predicting with it."""
