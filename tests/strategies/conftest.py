from tests.support.training_fixtures import trainings  # noqa: F401
