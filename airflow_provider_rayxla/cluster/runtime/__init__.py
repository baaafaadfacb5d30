"""The driver of a job, its workers, and the messages between them."""
