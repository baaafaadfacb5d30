"""The job behind `rayxla check`."""
