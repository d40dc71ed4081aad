"""Put the objective on its devices: on one, replicated by DDP, or sharded by FSDP2."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cachepipe.config.training import TrainSettings
from cachepipe.models.lazy import lazy_tensor, materialize, read, releasing_memory, replace_weights
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective


def parallelize(objective: Objective, settings: TrainSettings, dist: DistContext) -> nn.Module:
    """Load the objective's weights, or this rank's shard of them, then compile and checkpoint its blocks.

    Returns the module to call for training, whose gradients come out averaged over the ranks.
    """
    blocks = objective.blocks()
    if dist.device.type == "cuda":  # a bf16 model's fp32 parts, such as RoPE's angles, need full precision
        torch.set_float32_matmul_precision("high" if settings.tf32 and objective.dtype == torch.float32 else "highest")
    sharded = dist.world_size > 1 and settings.parallel == "fsdp"
    dist.together(partial(load_shard, objective, dist) if sharded else partial(materialize, objective, dist.device))
    objective.prepare()
    reshard(objective)
    for block in blocks:
        if settings.compile:
            block.forward = torch.compile(block.forward, dynamic=True)
        if settings.gradient_checkpointing:
            block.forward = partial(checkpointed, block.forward)
    if dist.world_size == 1 or sharded:
        return objective
    return _Replicated(objective)


def saves_memory(settings: TrainSettings, dist: DistContext) -> bool:
    """Return whether the run trades speed for memory, by gradient checkpointing or by sharding."""
    return settings.gradient_checkpointing or (dist.world_size > 1 and settings.parallel == "fsdp")


@releasing_memory()
def load_shard(objective: Objective, dist: DistContext) -> None:
    """Shard the objective on the meta device, and then read this rank's rows of each weight."""
    weights = dict(objective.named_parameters())
    buffers = {name: read(buffer) for name, buffer in objective.named_buffers(remove_duplicate=False)}
    replace_weights(objective, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    policy = MixedPrecisionPolicy(objective.gather_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": init_device_mesh(dist.device.type, (dist.world_size,)), "mp_policy": policy}
    for module in (*objective.blocks(), objective):  # embeddings and the lm_head, which may be tied, stay with the root
        fully_shard(module, **options)
    for method in ("prepare", "calibrate", "eval_step", "generate_replies", "greedy_replies", "outputs"):
        register_fsdp_forward_method(objective, method)
    objective.to_empty(device=dist.device)
    with torch.no_grad():
        for name, buffer in buffers.items():
            objective.get_buffer(name).copy_(buffer)
        for name, shard in objective.named_parameters():
            assert isinstance(shard, DTensor)
            rows = -(-len(shard) // dist.world_size)  # FSDP splits as `torch.chunk` does
            shard.to_local().copy_(read(weights[name], slice(dist.rank * rows, (dist.rank + 1) * rows)))


class _Replicated(DistributedDataParallel):
    """DDP that exchanges gradients only while `exchanging` is true.

    With DDP's own `no_sync`, gradients would accumulate outside its buckets, and take twice the memory.
    """

    def __init__(self, objective: Objective) -> None:
        # Some weights may be unused in a step, such as an expert that gets no token.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        super().__init__(objective, find_unused_parameters=True, gradient_as_bucket_view=True, **options)
        self.exchanging = True
        self.register_comm_hook(None, self._exchange)

    def _exchange(self, group: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        return allreduce_hook(group, bucket) if self.exchanging else noop_hook(group, bucket)


def set_gradient_sync(module: nn.Module, *, enabled: bool) -> None:
    """Turn DDP's exchange of gradients on or off. FSDP always exchanges them, so that it never holds them in full."""
    if isinstance(module, _Replicated):
        module.exchanging = enabled


def reshard(objective: nn.Module) -> None:
    """Free the root's weights, which FSDP leaves gathered after a forward pass without a backward one."""
    if isinstance(objective, FSDPModule):
        objective.reshard()


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor, which every rank must then do. Any other tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def with_whole_tensors(tensors: dict[str, Tensor], use: Callable[[dict[str, Tensor]], None], dist: DistContext) -> None:
    """Call `use` on rank 0 with lazy, unsharded versions of these tensors. All ranks must call this.

    Whenever rank 0 reads a tensor, it sends the name to the other ranks, and they gather that tensor together. So no
    rank holds more than one full tensor at a time.
    """

    @lru_cache(1)  # fused experts are read a few rows at a time
    def whole(name: str) -> Tensor:
        if isinstance(tensors[name], DTensor):
            dist.gather(name)
        return full_tensor(tensors[name])

    def lazily(name: str) -> Tensor:
        return lazy_tensor(tensors[name].shape, tensors[name].dtype, lambda rows: read(whole(name), rows))

    def use_or_serve() -> None:
        if not dist.is_main:
            while name := dist.gather("")[0]:
                full_tensor(tensors[name])
            return
        try:
            use({name: lazily(name) for name in tensors})
        finally:
            whole.cache_clear()
            dist.gather("")

    dist.together(use_or_serve)


def checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a block's `forward` with gradient checkpointing."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
