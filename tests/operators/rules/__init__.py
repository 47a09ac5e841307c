"""Where an OpInfo needs more than a plain comparison. Each module here lists the `RULES` of one area."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Rule:
    #: OpInfo names or shell patterns, separated by spaces. So are `dtypes` and `checks`.
    names: str
    reason: str
    dtypes: str = "*"
    checks: str = "*"
    #: `where(sample)` limits the rule to some samples.
    where: Callable | None = None
    #: The samples cannot be judged.
    skip: bool = False
    #: Running on the CPU is accepted. The results must still be right.
    falls_back: bool = False
    #: A sample that draws random numbers is judged by its shapes and dtypes.
    random: bool = False
    #: For results that are not unique: `canonical(result, sample)` gives what to compare and to differentiate. It gets
    #: both on the CPU.
    canonical: Callable | None = None
    #: Positions in `sample.args` of tensors that stay on the CPU.
    on_host: tuple[int, ...] = ()
    #: An error input must raise the same class, but may word it differently.
    own_message: bool = False


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def every_rule():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [rule for module in modules for rule in module.RULES]


def rules_for(case):
    return [
        rule
        for rule in every_rule()
        if matches(case.name, rule.names) and matches(case.dtype, rule.dtypes) and matches(case.check, rule.checks)
    ]
