import io

import numpy as np
from PIL import Image


def _folder(path):
    return path.split("/")[-2]


def find_classes(files):
    return sorted({_folder(row["path"]) for row in files.iter_rows()})


def label(files, state):
    return {"image": files["bytes"], "label": [state.index(_folder(path)) for path in files["path"]]}


def decode(columns, *, training, rng, size):
    """Runs for every batch, so each epoch sees other flips. Draw only from `rng`, which a resume repeats."""
    import torch

    images = np.stack([Image.open(io.BytesIO(data)).convert("RGB").resize((size, size)) for data in columns["image"]])
    if training:
        flipped = rng.random(len(images)) < 0.5
        images[flipped] = images[flipped, :, ::-1]
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(columns["label"])
