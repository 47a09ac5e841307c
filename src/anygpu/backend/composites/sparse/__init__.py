"""`torch.sparse` on the device. PyTorch's own sparse tensors hold ordinary device tensors, which these kernels use."""

from anygpu.backend.composites.sparse import arithmetic, conversions, dispatch, gradients, products  # noqa: F401
