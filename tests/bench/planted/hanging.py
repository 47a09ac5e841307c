import os
import sys
import time


def job(batch):
    print(f"hanging in {os.getpid()}", file=sys.stderr, flush=True)
    time.sleep(300)
