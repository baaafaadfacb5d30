"""Marks that say when something in the store was last used. Pruning goes by them."""

MARKS = "used"


def unit_of(path: str) -> str:
    """What a store-relative path is kept or pruned with: a run, a job or an upload as a whole, else the object."""
    parts = path.rstrip("/").split("/")
    return "/".join(parts[:2] if parts[0] in ("runs", "jobs", "uploads") else parts)
