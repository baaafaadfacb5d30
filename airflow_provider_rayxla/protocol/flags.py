"""The words that mean true and false, for the operators' own flags and for those of the user's code."""

_MEANINGS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n", "0"), False),
}
SPELLINGS = "true or false (also yes or no, on or off, 1 or 0)"


def read_flag(text: str) -> bool | None:
    """The boolean that the text spells, or None if it spells neither."""
    return _MEANINGS.get(text.strip().lower())
