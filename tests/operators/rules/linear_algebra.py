"""Eigenvectors and singular vectors are unique only up to their phases, so these compare what they add up to."""

import torch

from . import Rule


def _weights(values):
    """Any function of the values gives a sum that the phases cancel from. This one tells the vectors apart."""
    return values.mul(1.5).sin()[..., None, :]


def _eigh(result, sample):
    values, vectors = result
    return values, (vectors * _weights(values)) @ vectors.mH


def _svd(u, values, vh):
    size = values.shape[-1]
    identities = (u.mH @ u).detach(), (vh @ vh.mH).detach()
    u, vh = u[..., :size], vh[..., :size, :]
    return (u * values[..., None, :]) @ vh, values, (u * _weights(values)) @ vh, *identities


def _old_svd(result, sample):
    return _svd(result[0], result[1], result[2].mH)


def _in_order(values):
    return values.gather(-1, (values.real + 0.618 * values.imag).argsort(-1))


def _eig(result, sample):
    values, vectors = result
    lengths = torch.linalg.vector_norm(vectors, dim=-2).detach()
    return _in_order(values), torch.linalg.solve(vectors, vectors * values[..., None, :], left=False), lengths


_PHASES = "each vector's phase is arbitrary"
RULES = [
    Rule("linalg.eigh", _PHASES, canonical=_eigh),
    Rule("linalg.svd", _PHASES, canonical=lambda result, sample: _svd(*result)),
    Rule("svd", _PHASES, canonical=_old_svd),
    Rule("svd_lowrank pca_lowrank", _PHASES, canonical=lambda result, sample: _old_svd(result, sample)[:3]),
    Rule(
        "svd_lowrank",
        "a sketch of fewer columns than the rank depends on the device's random numbers",
        where=lambda sample: sample.kwargs["M"] is not None,
        random=True,
    ),
    Rule("linalg.eig", "eigenvalues come in no set order", canonical=_eig),
    Rule("linalg.eigvals", "eigenvalues come in no set order", canonical=lambda result, sample: _in_order(result)),
]
