"""Operators made of other operators on real tensors. Importing a module adds its kernels."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
