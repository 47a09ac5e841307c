import os
import signal


def job(batch):
    os.kill(os.getpid(), signal.SIGKILL)
