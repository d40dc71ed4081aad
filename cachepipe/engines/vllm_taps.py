"""Runs in vLLM's workers, and makes its pooling model return the states of some layers beside the final ones."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

SETTING = "cachepipe_layers"  # in `additional_config`, which also keeps vLLM's compiled graphs apart


class Taps:
    """A worker extension: vLLM adds it to the bases of its worker's class."""

    def init_worker_extension(self: Any) -> None:
        """Called before the model loads. The layers are chosen right after that, before anything is compiled."""
        load_model = self.load_model

        def load_and_tap(*arguments: Any, **options: Any) -> None:
            load_model(*arguments, **options)
            model = self.get_model()
            if hasattr(model, "set_aux_hidden_state_layers"):  # otherwise the caller finds the states too narrow
                model.set_aux_hidden_state_layers(taps := tuple(self.vllm_config.additional_config[SETTING]))
                model.register_forward_hook(_side_by_side)
                for name, module in model.named_modules():
                    if name.endswith(tuple(f".layers.{tap}" for tap in taps)):
                        module.register_forward_pre_hook(_on_copies, with_kwargs=True)

        self.load_model = load_and_tap


def _on_copies(_: object, arguments: Any, options: Any) -> Any:
    """Give a block copies of its inputs. vLLM may keep one as a layer's state, and a GPU's norm adds to it in place."""
    return tree_map_only(torch.Tensor, torch.clone, (arguments, options))


def _side_by_side(_: object, __: object, output: Any) -> Any:
    """Join (final, layers) into one tensor [tokens, width]: the layers in rising order, and then the final state."""
    return torch.cat([*output[1], output[0]], -1) if isinstance(output, tuple) else output
