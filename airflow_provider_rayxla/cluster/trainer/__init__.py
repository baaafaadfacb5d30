"""Lightning's Trainer on a worker, as training, evaluation and prediction all set it up."""
