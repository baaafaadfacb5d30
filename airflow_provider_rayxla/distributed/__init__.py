"""A worker's place in its group, and the exchanges between ranks. Nothing here imports Lightning."""
