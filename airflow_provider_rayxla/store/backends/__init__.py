"""S3 and a directory, behind one interface."""
