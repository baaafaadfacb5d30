"""The job behind `@task.ray`."""
