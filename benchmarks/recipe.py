"""The paper's training recipe in PyTorch: the baseline of every fit benchmark."""

import torch

BATCH_ROWS = 10_000
MAX_STEPS = 1000


def objective(layer, features, targets):
    inverse = torch.linalg.pinv(layer.weight)
    penalty = 0.99 * inverse.abs().sum() + 0.01 * inverse.square().sum()
    error = torch.nn.functional.mse_loss(layer(features), targets, reduction="sum") / len(features)
    return error + 2 / layer.in_features * penalty


@torch.no_grad()
def _repair(weight):
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    vanishing = values <= values[0] * max(weight.shape) * torch.finfo(weight.dtype).eps
    weight.copy_(left * torch.where(vanishing, 1e-3 * torch.rand_like(values), values) @ right)


def fit(features, targets, steps=MAX_STEPS):
    """Returns the layer and the number of steps taken.

    Its progress checks reuse the step's own loss, so they cost it nothing.
    """
    torch.manual_seed(0)
    layer = torch.nn.Linear(features.shape[1], targets.shape[1], device=features.device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    (settings,), best, stalled = optimizer.param_groups, float("inf"), 0
    for step in range(1, steps + 1):
        rows = torch.randperm(len(features))[:BATCH_ROWS] if len(features) > BATCH_ROWS else ...
        optimizer.zero_grad()
        loss = objective(layer, features[rows], targets[rows])
        loss.backward()
        optimizer.step()
        if torch.linalg.matrix_rank(layer.weight.detach()) < layer.in_features:
            _repair(layer.weight)
        if step % 10 == 0:
            best, stalled = (loss.item(), 0) if loss.item() < best else (best, stalled + 1)
            if stalled == 3:
                settings["lr"], stalled = settings["lr"] / 10, 0
            if settings["lr"] < 0.99e-3:
                break
    return layer, step
