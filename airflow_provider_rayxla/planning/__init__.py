"""A task's rendered arguments as a job's spec, or as a result that needs no job. One module per kind of job."""
