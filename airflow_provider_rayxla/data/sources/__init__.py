"""A dataset's raw rows: its files downloaded, read in one set of types, and split."""
