"""The update rules in float64 NumPy, one row or layer at a time, with none of the library's."""

import numpy as np
import torch

from trainstep.experiments.records import caffe2_outputs

CAFFE2 = caffe2_outputs()


def sparse_gradient(ids, values, like):
    """As ``nn.Embedding`` would make it: unsorted, with repeats."""
    ids = torch.tensor(ids, dtype=torch.long, device=like.device)
    values = torch.as_tensor(values, dtype=like.dtype).to(like.device)
    values = values.reshape(len(ids), *like.shape[1:])
    return torch.sparse_coo_tensor(ids[None], values, like.shape, check_invariants=False)


def lars(w, grads, lr, momentum, weight_decay, nesterov, trust, offset, min_ratio, max_ratio, larc):
    velocity = np.zeros_like(w)
    for g in grads:
        size, slope = np.sqrt((w * w).sum()), np.sqrt((g * g).sum())
        r = trust * size / (slope + (weight_decay + offset) * size) if size else 1.0
        r = max(min(r, max_ratio), min_ratio)
        rate = min(r, lr) if larc else r * lr
        push = rate * (g + weight_decay * w)
        velocity = momentum * velocity + push  # the paper's form, equal while lr is constant
        w = w - (push + momentum * velocity if nesterov else velocity)
    return w


def lamb(w, grads, lr, betas, eps, weight_decay, min_ratio, max_ratio):
    m = v = np.zeros_like(w)
    for t, g in enumerate(grads, start=1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        u = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps) + weight_decay * w
        size, stride = np.linalg.norm(w), np.linalg.norm(u)
        w = w - lr * np.clip(size / stride if size and stride else 1, min_ratio, max_ratio) * u
    return w


def cosine_or_dot(g, u, normalized):
    scale = max(np.linalg.norm(g), 1e-12) * max(np.linalg.norm(u), 1e-12) if normalized else 1
    return (g * u).sum() / scale


def adam(w, steps, rowwise, lr, betas, eps, weight_decay, max_norm, eps_on, bias_correction,
         lr_adaption, lr_alpha, lr_normalized):  # fmt: skip
    """``steps`` is a list of (ids, one gradient for each listing). Returns the weights and rate."""
    w, (b1, b2) = w.copy(), betas
    m, v, u, visits = np.zeros_like(w), np.zeros_like(w), np.zeros_like(w), np.zeros(len(w))
    for step, (ids, listed) in enumerate(steps, start=1):
        g = np.zeros_like(w)
        np.add.at(g, ids, listed)
        if lr_adaption == "hypergradient":
            signal = lr_alpha * cosine_or_dot(g, u, lr_normalized)
            lr = lr * (1 + signal) if lr_normalized else lr + signal
        u = np.zeros_like(w)  # for the hypergradient, it ends as −∂w/∂lr
        for i in set(ids):
            visits[i] += 1
            t = visits[i] if bias_correction == "row" else step
            m[i] = b1 * m[i] + (1 - b1) * g[i]
            v[i] = b2 * v[i] + (1 - b2) * (np.mean(g[i] ** 2) if rowwise else g[i] ** 2)
            if eps_on == "raw":
                u[i] = np.sqrt(1 - b2**t) / (1 - b1**t) * m[i] / (np.sqrt(v[i]) + eps)
            else:
                u[i] = m[i] / (1 - b1**t) / (np.sqrt(v[i] / (1 - b2**t)) + eps)
            # A complex step in the rate gives the derivative, with no formula for it.
            x = w[i] - (lr + 1e-30j) * (u[i] + weight_decay * w[i])
            if max_norm is not None and np.linalg.norm(x.real) > max_norm:
                x *= max_norm / np.sqrt((x * x).sum())
            w[i] = x.real
            if lr_adaption == "hypergradient":
                u[i] = -x.imag / 1e-30
        if lr_adaption == "caffe2":
            signal = lr_alpha * cosine_or_dot(g, u, lr_normalized)
            lr = lr * (1 - signal) if lr_normalized else lr + signal
    return w, lr
