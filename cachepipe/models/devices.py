"""Choose a process's devices and precision, and recognise out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cachepipe.config.models import Dtype
from cachepipe.errors import CachepipeError, InputError

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def available_devices(names: list[str], *, role: str) -> list[torch.device]:
    """Resolve device names. `cuda` means every GPU. An empty list means every GPU, or the CPU if there is no GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not names:
        return gpus or [torch.device("cpu")]
    known = {"cpu": [torch.device("cpu")], **{name: [gpu] for gpu in gpus for name in (str(gpu), str(gpu.index))}}
    known |= {"cuda": gpus} if gpus else {}
    for name in names:
        if name.lower() not in known:
            raise InputError(f"{role}.devices: there is no device {name} here. Choose from: {', '.join(known)}.")
    devices = [device for name in names for device in known[name.lower()]]
    if len({device.type for device in devices}) > 1:
        raise InputError(f"{role}.devices: give GPUs or the CPU, not both.")
    return devices


def compute_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    """Resolve a `dtype` setting: `auto` is bf16 on a GPU, and fp32 on a CPU."""
    return torch.bfloat16 if name == "bf16" or (name == "auto" and device.type == "cuda") else torch.float32


@contextmanager
def explain_out_of_memory(message: str) -> Iterator[None]:
    """Replace an out-of-memory error with a CachepipeError. `message` should say which setting to change."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise CachepipeError(message) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that a GPU or the host ran out of memory."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in ("allocate memory", "out of memory"))
    )


def forward_name(module: torch.nn.Module) -> str:
    """Return the attribute that holds a module's own `forward`. accelerate's wrapper moves weights, and must stay."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"
