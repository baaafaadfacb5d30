"""The code and the runtime environment that go to the cluster with a job."""
