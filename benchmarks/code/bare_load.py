"""`bare_load.py FILE`: the least that an evaluation or a prediction must do."""

import sys

from models import Classifier

print(len(Classifier.load_from_checkpoint(sys.argv[1], weights_only=False).state_dict()))
