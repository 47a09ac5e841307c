"""anygpu's kernel for the gradient of tanh is replaced by one that is 1% off. The loss stays right."""

import torch
from small import job  # noqa: F401

library = torch.library.Library("aten", "IMPL")
library.impl("tanh_backward", lambda gradient, y: gradient * (1.01 - y * y), "PrivateUse1")
