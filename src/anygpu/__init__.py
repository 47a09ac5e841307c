"""PyTorch on any GPU. Importing this package registers the device "anygpu"; no driver is loaded until its first use."""

import os

__version__ = "0.1.0"

if os.environ.get("ANYGPU_REGISTER") != "0":
    from anygpu.backend import register

    register()
