import pytest
import torch

from cachepipe import Targets, sparse_kl
from cachepipe.losses.buffers import chunk_rows, empty, logits_buffer, spare_blocks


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
    like = torch.zeros(1)
    spare_blocks.clear()
    view = empty(4, 100, like)[0].detach().numpy()
    address, other = view.ctypes.data, empty(4, 100, like)
    assert other.data_ptr() != address
    del view
    assert empty(3, 100, like).data_ptr() == address
    larger = empty(5, 100, like)
    assert not spare_blocks and larger.shape == (5, 100)


def test_a_gradient_that_is_kept_survives_later_calls():
    torch.manual_seed(0)
    weight, targets = torch.randn(50, 6, requires_grad=True), Targets.from_logits(torch.randn(9, 50))
    states = torch.randn(4, 9, 6)
    kept = [torch.autograd.grad(sparse_kl(hidden, weight, targets), weight)[0] for hidden in states]
    for hidden, gradient in zip(states, kept, strict=True):
        torch.testing.assert_close(gradient, ((hidden @ weight.T).softmax(1) - targets.dense()).T @ hidden)
