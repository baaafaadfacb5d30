"""Raw rows to prepared ones, by the user's transform."""
