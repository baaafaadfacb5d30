"""Turning a task's rendered arguments into a job's spec, or into a result if no job is needed.

Each kind of job has a module with a `plan` function. The other modules read arguments that several kinds share.
"""
