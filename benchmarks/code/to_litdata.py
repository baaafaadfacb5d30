"""Write rows in litdata's format: `to_litdata.py <a .npy file or a folder of JPEGs> <folder>`"""

import sys
from pathlib import Path

import numpy as np
from litdata.streaming import Cache

source, cache = Path(sys.argv[1]), Cache(sys.argv[2], chunk_bytes="32MB")
if source.is_dir():
    rows = ({"jpeg": path.read_bytes(), "y": 0} for path in sorted(source.iterdir()))
else:
    rows = ({"x": row, "y": 0.0} for row in np.load(source))
for index, row in enumerate(rows):
    cache[index] = row
cache.done()
cache.merge()
print("null")
