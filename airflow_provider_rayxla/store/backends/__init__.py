"""S3, GCS and a directory, behind one interface."""
