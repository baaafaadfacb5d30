"""Small synthetic sources."""

import io
import uuid

import numpy as np
import pandas as pd


def points(rows, seed=0, first_id=0):
    """Rows with an id, four features and a target that depends on them."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(rows, 4)).round(4)
    target = (features @ [1.0, -2.0, 0.5, 0.0] + 0.1 * random.normal(size=rows)).round(4)
    frame = pd.DataFrame(features, columns=list("abcd")).assign(y=target)
    frame.insert(0, "id", np.arange(first_id, first_id + rows))
    return frame


def raw_prefix():
    return f"s3://raw/{uuid.uuid4().hex[:12]}"


def put(s3, uri, content):
    """Upload bytes, or a DataFrame or array in the format that the URI's ending names."""
    if isinstance(content, pd.DataFrame):
        content = content.to_parquet() if uri.endswith(".parquet") else content.to_csv(index=False).encode()
    elif isinstance(content, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, content)
        content = buffer.getvalue()
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    s3.client().put_object(Bucket=bucket, Key=key, Body=content)
    return uri


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
