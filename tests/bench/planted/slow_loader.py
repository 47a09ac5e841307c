import time

import small
from small import BATCH, job  # noqa: F401
from torch.utils.data import Subset


class SlowDisk(Subset):
    def __getitems__(self, indices):
        time.sleep(0.5)
        return super().__getitems__(indices)


def dataset():
    return SlowDisk(small.dataset(), range(256))
