import io

import pandas as pd
import pytest


@pytest.fixture
def models(preprocess):
    from tests.support.predicting import Models  # imports Airflow, which must wait for the guards

    return Models(preprocess)


@pytest.fixture(params=["csv", "parquet", "records", "frame served", "dicts served"])
def predict(request, models, raw):
    """`predict(checkpoint, frame, keep)`, by each way that rows can come."""

    def run(checkpoint, frame, keep=()):
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
        if request.param.endswith("served"):
            predictor, given = checkpoint.predictor(), frame if request.param == "frame served" else rows
            # The second call may take a shorter way than the first.
            first, second = (predictor.predict(given, keep) for _ in range(2))
            pd.testing.assert_frame_equal(first, second)
            return second
        if request.param == "parquet":
            frame.to_parquet(buffer := io.BytesIO())
            rows = raw("new/rows.parquet", buffer.getvalue())
        elif request.param == "csv":
            rows = raw("new/rows.csv", frame.to_csv(index=False).encode())
        return models.batch(checkpoint, source=rows, keep_columns=list(keep))

    return run
