"""Has the system compile a kernel's source, with its arithmetic as written."""

from __future__ import annotations

from typing import Any

from anygpu.runtime.metal import sources
from anygpu.runtime.metal.framework import made, metal, temporaries
from anygpu.runtime.slang.kernels import Bindable


def library(chip: Any, text: str) -> Any:
    """By default, Metal would assume that no NaN or infinity occurs, and take loose functions."""
    api = metal()
    with temporaries():
        options = api.MTLCompileOptions.new()
        options.setLanguageVersion_(api.MTLLanguageVersion3_2)
        options.setMathMode_(api.MTLMathModeSafe)
        options.setMathFloatingPointFunctions_(api.MTLMathFloatingPointFunctionsPrecise)
        return made(chip.newLibraryWithSource_options_error_(text, options, None))


class Pipeline:
    def __init__(self, chip: Any, text: str) -> None:
        name, self.group_size = sources.entry_of(text)
        with temporaries():
            function = made((library(chip, text).newFunctionWithName_(name), None))
            self.state = made(chip.newComputePipelineStateWithFunction_error_(function, None))


class Kernel(Bindable):
    def __init__(self, chip: Any, text: str, source: str) -> None:
        super().__init__(source)
        self.pipeline = Pipeline(chip, text)
