"""Links from a task instance to other sites."""
