"""A plain training loop on full logits, a document at a time, to hold the real one to."""

import torch

from tests.commands import weights

# A large epsilon makes AdamW's update proportional to the gradient, so a wrongly scaled gradient shows.
PLAIN = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "optimizer.eps": 1e-2, "eval.max_tokens": 0}


def train_reference(student, documents, summed_loss, *, steps, lr, loss_tokens=None):
    """Every step takes all the documents. Gives the mean loss of each."""
    groups = [
        {"params": [p for p in student.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), eps=1e-2), []
    for _ in range(steps):
        loss = sum(map(summed_loss, documents)) / (loss_tokens or sum(doc.loss_mask.sum() for doc in documents))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)
