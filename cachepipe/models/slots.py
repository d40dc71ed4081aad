"""Sample many replies in a fixed number of batch slots, giving the slot of a finished text to a waiting one."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from cachepipe.core.tensors import move
from cachepipe.models.backbone import Backbone
from cachepipe.models.decoding import Decoder
from cachepipe.models.prefix_cache import PrefixCache
from cachepipe.models.sampler import Sampler, Text


def continue_in_slots(
    backbone: Backbone, texts: Sequence[Text], sampler: Sampler, slots: int, kept: PrefixCache | None
) -> None:
    """Continue each text until it is finished or as long as `backbone.widest_batch()`, with `slots` texts at a time.

    A text is extended only when it leaves its slot, so the texts that an error interrupts are unchanged. The forward
    passes depend only on the texts and their tokens, so ranks that sample the same texts stay in lockstep.
    """
    widest, waiting = backbone.widest_batch(), deque(texts)

    def admit(count: int) -> list[_Slot]:
        return [_Slot(waiting.popleft(), widest) for _ in range(min(count, len(waiting)))]

    running, idle_steps = admit(slots), 0
    max_length = max(len(text.ids) + text.room(widest) for text in texts)
    decoder = Decoder(backbone, [slot.prompt for slot in running], kept, max_length)
    while running:
        if finished := _draw(running, decoder.logits, sampler):
            for slot in (running[number] for number in finished):
                slot.text.extend(slot.ids, slot.logprobs, sampler.eos_ids)
            running = [running[number] for number in decoder.drop(finished)]
        if running:
            decoder.append(torch.tensor([slot.ids[-1] for slot in running]))
        # A prefill costs a forward pass, which could advance every slot by a step. Free slots therefore wait for others
        # until they have lost that many steps together, unless no text is running or every waiting text fits.
        free = slots - len(running)
        idle_steps += free
        if waiting and (idle_steps >= slots or free >= len(waiting)):
            admitted, idle_steps = admit(free), 0
            decoder.add([slot.prompt for slot in admitted])
            running += admitted


class _Slot:
    """A running text, with the tokens that it has drawn in this slot."""

    def __init__(self, text: Text, widest: float) -> None:
        self.text, self.prompt, self.cursor = text, torch.from_numpy(text.ids), text.cursor()
        self.uniforms = text.uniforms(text.room(widest)).numpy()  # one for each token that it may draw
        self.ids: list[int] = []
        self.logprobs: list[float] = []


def _draw(running: Sequence[_Slot], logits: Tensor, sampler: Sampler) -> set[int]:
    """Draw a token in each slot, and return the slots that are done. Only here does the host wait for the device."""
    uniforms = torch.tensor([slot.uniforms[len(slot.ids)] for slot in running], dtype=torch.float64)
    drawn = sampler.draw(logits, move(uniforms, logits.device), [slot.cursor for slot in running])
    tokens, logprobs = torch.stack([each.double() for each in drawn]).tolist()
    sampler.require_finite(logprobs)
    finished = set()
    for number, (slot, token, logprob) in enumerate(zip(running, map(int, tokens), logprobs, strict=True)):
        slot.ids.append(token)
        slot.logprobs.append(logprob)
        if slot.cursor:
            slot.cursor.advance(token)
        if token in sampler.eos_ids or len(slot.ids) == len(slot.uniforms):
            finished.add(number)
    return finished
