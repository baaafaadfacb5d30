from tests.support.training_fixtures import trained, trainings  # noqa: F401
