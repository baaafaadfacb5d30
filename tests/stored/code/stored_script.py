import lightning
import torch
from stored_model import Line

rows = [{"x": row, "y": row.sum()} for row in torch.eye(4)]
model = Line({"means": [0] * 4})
lightning.Trainer(max_epochs=2, logger=False).fit(model, *(torch.utils.data.DataLoader(rows, 2) for _ in range(2)))
