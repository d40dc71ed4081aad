import tracemalloc

import pytest
import torch

from cachepipe import Targets, sparse_kl
from cachepipe.losses.buffers import Pool, chunk_rows, gradient_pool, logits_buffer, logits_pool


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (5, 64), (0, 7)])
def test_rows_are_aligned_and_do_not_overlap(shape, dtype):
    buffer = logits_buffer(*shape, torch.zeros(1, dtype=dtype))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(buffer.copy_(values), values) and buffer.dtype == dtype
    assert all(row.data_ptr() % 64 == 0 for row in buffer)


@pytest.mark.parametrize(
    ("columns", "on_cpu", "on_gpu"), [(300, 1024, 4096), (49152, 1024, 1024), (262144, 512, 1024), (2**21, 256, 1024)]
)
def test_a_chunk_follows_the_budget_between_its_bounds(columns, on_cpu, on_gpu):
    assert chunk_rows(columns, torch.float32, torch.device("cpu")) == on_cpu
    assert chunk_rows(columns, torch.bfloat16, torch.device("cuda")) == on_gpu


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    like, pool = torch.zeros(1), Pool(keeps=2, exact=False)
    view = pool.empty(4, 100, like)[0].detach().numpy()
    address, other = view.ctypes.data, pool.empty(4, 100, like)
    assert other.data_ptr() != address
    del view
    assert pool.empty(3, 100, like).data_ptr() == address
    larger = pool.empty(5, 100, like)
    assert not pool.spare and larger.shape == (5, 100)


def test_kept_gradients_hold_only_their_own_memory_and_give_it_back():
    weight, targets = torch.randn(2000, 8, requires_grad=True), Targets.from_logits(torch.randn(200, 2000))
    hidden, logits_bytes = torch.randn(200, 8), 200 * 2000 * 4
    torch.autograd.grad(sparse_kl(hidden, weight, targets), weight)
    logits_pool.spare.clear()
    gradient_pool.spare.clear()
    tracemalloc.start()
    try:
        kept = [torch.autograd.grad(sparse_kl(hidden, weight, targets), weight)[0] for _ in range(20)]
        assert tracemalloc.get_traced_memory()[0] == pytest.approx(logits_bytes + 20 * weight.nbytes, rel=0.1)
        kept.clear()
        assert tracemalloc.get_traced_memory()[0] == pytest.approx(logits_bytes + 2 * weight.nbytes, rel=0.1)
    finally:
        tracemalloc.stop()


def test_a_gradient_that_is_kept_survives_later_calls():
    torch.manual_seed(0)
    weight, targets = torch.randn(50, 6, requires_grad=True), Targets.from_logits(torch.randn(9, 50))
    states = torch.randn(4, 9, 6)
    kept = [torch.autograd.grad(sparse_kl(hidden, weight, targets), weight)[0] for hidden in states]
    for hidden, gradient in zip(states, kept, strict=True):
        torch.testing.assert_close(gradient, ((hidden @ weight.T).softmax(1) - targets.dense()).T @ hidden)
