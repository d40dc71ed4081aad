"""The table of quantisation schemes. Training, exports, the help and every refusal read it."""

from dataclasses import dataclass
from typing import Literal

SchemeName = Literal["int4", "int8", "fp8", "nvfp4", "mxfp4"]


@dataclass(frozen=True)
class FloatGrid:
    """The values of a small floating-point type."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = FloatGrid(mantissa_bits=1, smallest_normal=1.0, largest=6.0)
E4M3 = FloatGrid(mantissa_bits=3, smallest_normal=2.0**-6, largest=448.0)


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantised: to symmetric codes, with one scale for each group of consecutive inputs."""

    name: SchemeName
    bits: int
    grid: FloatGrid | None  # None for integers
    group_size: int | None  # None for one scale per row, and per token
    scale_type: Literal["float", "e4m3", "e8m0"]  # e4m3 scales are divided by a global scale of the whole matrix
    rounds_inputs: bool
    packed_format: str  # its name in compressed-tensors
    gguf_dtypes: tuple[str, ...] = ()  # the quantised GGUF types that hold its codes exactly, the default first
    served_group_sizes: tuple[int, ...] = ()  # if `student.group_size` applies: those that vLLM's Marlin kernel takes

    @property
    def has_global_scale(self) -> bool:
        return self.scale_type == "e4m3"

    @property
    def is_calibrated(self) -> bool:
        """Whether the inputs have a stored global scale, which must be measured on data."""
        return self.rounds_inputs and self.has_global_scale

    @property
    def own_teacher_lr(self) -> float:
        """The default learning rate of a model that teaches its own copy. Larger steps add error of their own."""
        return 1e-5 if self.bits == 4 else 2e-6

    @property
    def needs_bf16(self) -> bool:
        """Whether compressed-tensors unpacks the weights only to bf16, so that transformers must run in bf16."""
        return self.grid == E2M1


SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        Scheme("int4", 4, None, 32, "float", False, "pack-quantized", ("q4_0", "q8_0"), (32, 64, 128)),
        Scheme("int8", 8, None, None, "float", False, "pack-quantized", ("q8_0",)),
        Scheme("fp8", 8, E4M3, None, "float", True, "float-quantized"),
        Scheme("nvfp4", 4, E2M1, 16, "e4m3", True, "nvfp4-pack-quantized"),
        Scheme("mxfp4", 4, E2M1, 32, "e8m0", True, "mxfp4-pack-quantized"),
    )
}


def scheme_names(**properties: object) -> str:
    """List the schemes that have these properties, as in "fp8, nvfp4 or mxfp4"."""
    *others, last = (
        name for name, scheme in SCHEMES.items() if all(getattr(scheme, key) == properties[key] for key in properties)
    )
    return f"{', '.join(others)} or {last}" if others else last
