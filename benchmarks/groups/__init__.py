"""One module a group of rows."""

import pkgutil

GROUPS = tuple(module.name for module in pkgutil.iter_modules(__path__))
