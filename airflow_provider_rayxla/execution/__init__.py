"""One try of a task: attach to its job or submit one, then watch, defer or stop it."""
