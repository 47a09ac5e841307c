"""Times anygpu beside its peers: `python -m benchmarks --help`."""

import time

#: A command's time limit counts from here, since importing PyTorch takes seconds.
STARTED = time.monotonic()
