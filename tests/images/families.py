"""Tiny random models of three families that see images, pictures for them, and a reference in plain transformers."""

import io
import json
import random

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

KINDS = ["qwen3_vl", "gemma3", "idefics3"]
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 64, "intermediate_size": 32, "initializer_range": 0.1}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_TOKENS = {
    "qwen3_vl": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "gemma3": ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    "idefics3": [
        *("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
}
_MARKUP = {
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "idefics3": "<image>",
}
# As in the real templates, Gemma trims each text, and Idefics writes no space before a leading image.
_AFTER_ROLE = {"idefics3": "{{ ':' if m.content is not string and m.content[0].type == 'image' else ': ' }}"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}AFTER{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKUP' if part.type == 'image' else part.textTRIM }}{% endfor %}{% endif %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistantPROMPT{% endif %}"
)
SMALLER = {  # `processor_kwargs` that give fewer tokens for an image
    "qwen3_vl": {"size": {"shortest_edge": 256, "longest_edge": 1024}},
    "idefics3": {"do_image_splitting": False},
}


def _like(kind):
    """Qwen3.5 has the tokens and the processor of Qwen3-VL."""
    return "qwen3_vl" if kind == "qwen3_5" else kind


def tokenizer(kind):
    """One token for each byte, and for up to four line breaks, which merge with those around one of Gemma's images."""
    kind = _like(kind)
    breaks = ["ĊĊ", "ĊĊĊĊ", "ĊĊĊ"]
    tokens = tiny.SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + breaks + _TOKENS[kind]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(tiny.SPECIAL + _TOKENS[kind])
    parts = {
        "AFTER": _AFTER_ROLE.get(kind, "{{ '\\n' }}"),
        "MARKUP": _MARKUP[kind],
        "TRIM": " | trim" * (kind == "gemma3"),
        "PROMPT": ":" if kind == "idefics3" else "{{ '\\n' }}",
    }
    template = _TEMPLATE
    for name, text in parts.items():
        template = template.replace(name, text)
    named = dict(zip(("boi_token", "eoi_token", "image_token"), _TOKENS[kind], strict=True)) if kind == "gemma3" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
        extra_special_tokens=named,
    )


def model(kind, seed=0):
    ids = tokenizer(kind).get_vocab()
    text = _TEXT | {"vocab_size": len(ids)}
    if _like(kind) == "qwen3_vl":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
        vision = _VISION | {"depth": 2, "num_heads": 2, "patch_size": 8, "out_hidden_size": 64}
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        special = {name: ids[token] for name, token in zip(names, _TOKENS["qwen3_vl"], strict=True)}
        text |= {"rope_parameters": rope}
        if kind == "qwen3_5":
            text |= {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
            text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
            text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **special)
    elif kind == "gemma3":
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        names = ("boi_token_index", "eoi_token_index", "image_token_index")
        special = {name: ids[token] for name, token in zip(names, _TOKENS[kind], strict=True)}
        config = transformers.Gemma3Config(text_config=text, vision_config=_SIGLIP, mm_tokens_per_image=16, **special)
    else:
        text |= {"model_type": "llama"}
        config = transformers.Idefics3Config(
            text_config=text, vision_config=_SIGLIP, scale_factor=2, image_token_id=ids["<image>"], pad_token_id=0
        )
    torch.manual_seed(seed)
    built = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if kind == "gemma3":  # it starts at zero, and the model would be blind
        torch.nn.init.normal_(built.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return built


def processor_config(kind):
    scaled = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_convert_rgb": True}
    if _like(kind) == "qwen3_vl":
        size = {"shortest_edge": 1024, "longest_edge": 4096}
        own = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8, "merge_size": 2, "size": size}
        return {"processor_class": "Qwen3VLProcessor"}, own | scaled
    if kind == "gemma3":
        own = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
        return {"processor_class": "Gemma3Processor", "image_seq_length": 16}, own | scaled
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    own = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
    return {"processor_class": "Idefics3Processor", "image_seq_len": 4}, own | scaled


def save(kind, folder, seed=0):
    model(kind, seed).save_pretrained(folder)
    if kind == "gemma3":  # the names of the published checkpoints
        path, prefixes = folder / "model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
        save_file({name.replace(*prefixes): each for name, each in load_file(path).items()}, path, {"format": "pt"})
    tokenizer(kind).save_pretrained(folder)
    own, of_images = processor_config(kind)
    (folder / "processor_config.json").write_text(json.dumps(own))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(of_images | {"processor_class": own["processor_class"]})
    )
    return folder


def picture(seed, size=None, format="PNG"):
    """Return the bytes of a picture of coloured blocks."""
    rng = np.random.default_rng(seed)
    blocks = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
    size = size or [(48, 48), (80, 32), (40, 64)][seed % 3]
    blocks.resize(size, Image.NEAREST).save(file := io.BytesIO(), format)
    return file.getvalue()


def chat(*turns):
    """Make a row from turns of the user and the assistant. In a list, a name that ends in .png is an image."""

    def part(item):
        return {"type": "image", "image": item} if item.endswith(".png") else {"type": "text", "text": item}

    contents = [turn if isinstance(turn, str) else list(map(part, turn)) for turn in turns]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]}


def rows(folder, count=10):
    """Write pictures, and return chats with one, several or none, at the start, the middle and the end of a turn."""
    rng, made = random.Random(0), []
    for number in range(count + 1):
        (folder / f"{number}.png").write_bytes(picture(number))
    for number in range(count):
        own, other = f"{number}.png", f"{number + 1}.png"
        asked, said, more = (tiny.sentence(rng, 2, 4) for _ in range(3))
        shapes = [
            ([own, asked], said),
            ([asked, own, other], said),
            (asked, said),
            ([own], said, [other, more], asked),
            ([f"{number - 4}.png", more], said),
        ]
        made.append(chat(*shapes[number % 5]))
    return made


class Reference:
    """A model with transformers' own processor, run on one row at a time."""

    def __init__(self, folder, pictures, **processor_kwargs):
        self.model, self.pictures = transformers.AutoModelForImageTextToText.from_pretrained(folder), pictures
        self.kwargs = processor_kwargs
        if self.model.config.model_type not in ("qwen3_vl", "qwen3_5"):
            self.processor = transformers.AutoProcessor.from_pretrained(folder)
            return

        class WithoutVideo(transformers.Qwen3VLProcessor):  # a video processor needs torchvision
            def check_argument_for_proper_class(self, *_):
                pass

        own = transformers.AutoTokenizer.from_pretrained(folder)
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.processor = WithoutVideo(images, own, None, chat_template=own.chat_template)

    def inputs(self, messages, *, prompt=False):
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        names = [part["image"] for each in messages for part in each["content"] if "image" in part and len(part) == 2]
        images = [[Image.open(self.pictures / name).convert("RGB") for name in names]] if names else None
        return self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **self.kwargs)

    def logprobs(self, row):
        """Return the ids, and the distributions [N, V] for the tokens of the assistant's turns."""
        messages, learned = row["messages"], []
        inputs = self.inputs(messages)
        for end in range(1, len(messages), 2):
            start = self.inputs(messages[:end], prompt=True)["input_ids"].shape[1]
            learned += range(start, self.inputs(messages[: end + 1])["input_ids"].shape[1] - 1)  # not the line break
        return inputs["input_ids"][0], self.model(**inputs).logits[0, torch.tensor(learned) - 1].log_softmax(1)

    def greedy(self, messages, tokens):
        inputs = self.inputs(messages, prompt=True)
        banned = [
            self.model.config.image_token_id,
            self.processor.tokenizer.convert_tokens_to_ids(self.processor.image_token),
        ]
        output = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=tokens, suppress_tokens=banned, eos_token_id=2
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()
