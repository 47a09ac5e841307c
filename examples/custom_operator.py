"""RMS normalisation as a custom operator: two kernels, a gradient, and a model that trains under torch.compile."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import anygpu
from anygpu import lang
from anygpu.lang import Pointer, Value

GROUP_SIZE = 64


def group_sum(value: Value) -> Value:
    """Gives every work-item the sum of all their values. A plain function is inlined where it is called."""
    partial, me = lang.array("local", lang.float32, GROUP_SIZE, "partial"), lang.thread_id()
    partial[me] = value
    lang.barrier()
    distance = GROUP_SIZE // 2
    # Python's own loop runs while the kernel is traced, so it unrolls.
    while distance:
        with lang.when(me < distance):
            partial[me] = partial[me] + partial[me + distance]
        lang.barrier()
        distance //= 2
    return partial[0]


def row_mean(first: Pointer, second: Pointer, columns: Value) -> Value:
    """The mean of two rows' products."""
    total = lang.Variable(0.0)
    for column in lang.loop(lang.thread_id(), columns, GROUP_SIZE):
        total.set(total.get() + first[column] * second[column])
    return group_sum(total.get()) / columns.to(lang.float32)


def own_row(columns: Value) -> Value:
    """A workgroup takes one row. Its start is an int64, so that the tensor may have more than 2³¹ elements."""
    return lang.group_id().to(lang.int64) * columns.to(lang.int64)


@anygpu.kernel
def normalise(x: Pointer, y: Pointer, columns: Value, epsilon: Value) -> None:
    x, y = x + own_row(columns), y + own_row(columns)
    scale = lang.call("rsqrt", row_mean(x, x, columns) + epsilon)
    for column in lang.loop(lang.thread_id(), columns, GROUP_SIZE):
        y[column] = x[column] * scale


@anygpu.kernel
def normalise_backward(x: Pointer, y_gradient: Pointer, x_gradient: Pointer, columns: Value, epsilon: Value) -> None:
    x, y_gradient, x_gradient = (pointer + own_row(columns) for pointer in (x, y_gradient, x_gradient))
    scale = lang.call("rsqrt", row_mean(x, x, columns) + epsilon)
    along_x = row_mean(x, y_gradient, columns) * scale * scale
    for column in lang.loop(lang.thread_id(), columns, GROUP_SIZE):
        x_gradient[column] = (y_gradient[column] - x[column] * along_x) * scale


@torch.library.custom_op("example::rms_norm", mutates_args=(), device_types="anygpu")
def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    y = x.new_empty(x.shape)
    normalise[x.shape[:-1].numel(), GROUP_SIZE](x.contiguous(), y, x.shape[-1], epsilon)
    return y


@torch.library.custom_op("example::rms_norm_backward", mutates_args=(), device_types="anygpu")
def rms_norm_backward(x: Tensor, y_gradient: Tensor, epsilon: float) -> Tensor:
    x_gradient = x.new_empty(x.shape)
    launch = normalise_backward[x.shape[:-1].numel(), GROUP_SIZE]
    launch(x.contiguous(), y_gradient.contiguous(), x_gradient, x.shape[-1], epsilon)
    return x_gradient


def describe_result(x: Tensor, *_: Any) -> Tensor:
    """torch.compile traces with tensors that have no data, so it needs only the result's shape and dtype."""
    return x.new_empty(x.shape)


def save_inputs(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.epsilon = inputs[1]


def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor, None]:
    return rms_norm_backward(*ctx.saved_tensors, y_gradient, ctx.epsilon), None


rms_norm.register_fake(describe_result)
rms_norm_backward.register_fake(describe_result)
rms_norm.register_autograd(backward, setup_context=save_inputs)


def main() -> None:
    torch.manual_seed(0)
    x, weights = torch.randn(5, 100, requires_grad=True), torch.randn(5, 100)
    ours, theirs = rms_norm(x.to("anygpu"), 1e-6).cpu(), nn.functional.rms_norm(x, [100], eps=1e-6)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, weights), torch.autograd.grad(theirs, x, weights))
    print("The output and the gradient match PyTorch's on the CPU.")

    first, second = nn.Linear(8, 96).to("anygpu"), nn.Linear(96, 1).to("anygpu")
    inputs = torch.randn(256, 8, device="anygpu")
    targets = inputs[:, :1].sin()
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)

    @torch.compile(fullgraph=True)
    def compute_loss() -> Tensor:
        return nn.functional.mse_loss(second(rms_norm(first(inputs), 1e-6).relu()), targets)

    for step in range(61):
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:2}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
