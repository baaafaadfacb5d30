"""Source files to raw rows, and raw rows to prepared ones."""
