"""One checkpoint format, whole or sharded: writing, publishing, finding and reading it."""
