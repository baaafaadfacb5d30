"""A model that uses its logger for more than metrics."""

import uuid

from resumable import Sensitive


class Logging(Sensitive):
    def __init__(self, trap=None, width=16):
        super().__init__(trap)
        # An object's text differs from one attempt to the next.
        self.save_hyperparameters({"width": width, "address": uuid.uuid4().hex})

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("f1@5", 0.5)

    def on_train_end(self):
        if hasattr(self.logger, "run_id"):
            self.logger.experiment.log_text(self.logger.run_id, self.logger.run_id, "notes/id.txt")
            self.logger.experiment.log_metric(self.logger.run_id, "by hand", float("inf"))
            for step in range(3):
                self.logger.log_metrics({"recall": step / 3}, step=step)
