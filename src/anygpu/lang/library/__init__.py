"""The functions of `anygpu.lang.intrinsics`, written in the kernel language for dialects that lack them.

Vulkan and Metal leave the results for infinities, NaN and large arguments open, allow errors of thousands of ulp, and
have no transcendental functions in float64. These definitions need only what both specify: sums and products that round
correctly, `fma`, `floor`, `ceil`, `fabs`, and the approximate `native_divide`, `native_sqrt` and `native_rsqrt`.
Each serves float32 and float64.
"""

from anygpu.lang.library import exact, exponential, gamma, geometric, integers, trigonometric
from anygpu.lang.library.table import CONVERSIONS, DEFINITIONS

__all__ = ["CONVERSIONS", "DEFINITIONS", "exact", "exponential", "gamma", "geometric", "integers", "trigonometric"]
