"""Running the user's code: importing it from an archive, building its objects, and running its scripts."""
