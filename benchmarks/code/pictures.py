"""JPEG decoding with augmentation, written once for all three loaders."""

import io

import numpy as np
import torch
from PIL import Image

SIDE, CROP = 160, 96


def augmented(data, rng):
    left, top = rng.integers(SIDE - 128, size=2)
    picture = Image.open(io.BytesIO(data)).resize((CROP, CROP), Image.BILINEAR, (left, top, left + 128, top + 128))
    pixels = np.asarray(picture)[:, :: rng.choice([1, -1])]
    return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32) / 255)


def collate(columns, *, training, rng):
    return {"x": torch.stack([augmented(data, rng) for data in columns["jpeg"]]), "y": torch.from_numpy(columns["y"])}
