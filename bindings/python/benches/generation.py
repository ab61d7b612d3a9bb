"""Generates text with DistilGPT2 split over two ranks, as Megatron does, on Ringfold and on Gloo in turn.

Each rank has half of the attention heads, of the feed-forward columns and of the vocabulary. A token takes
twelve all-reduces and one all-gather. Start it with `ringfold run -n 2`.
"""

import os

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from timing import cell, race, row
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TOKENS = 32

dist.init_process_group("ringfold")
rank = dist.get_rank()
size = dist.get_world_size()
groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
group = groups[0]


def our_share(whole: Tensor, dim: int, fused: int = 1) -> nn.Parameter:
    """This rank's share of each of the `fused` matrices that lie side by side in `whole`."""
    return nn.Parameter(torch.cat([it.chunk(size, dim)[rank] for it in whole.chunk(fused, dim)], dim))


def split_pair(first: nn.Module, second: nn.Module, fused: int) -> None:
    """Splits the columns of one layer and the rows of the next, whose outputs are then summed."""
    first.weight = our_share(first.weight, 1, fused)
    first.bias = our_share(first.bias, 0, fused)
    first.nf //= size
    second.weight = our_share(second.weight, 0)
    second.bias = nn.Parameter(second.bias / size)
    second.register_forward_hook(lambda _, __, output: dist.all_reduce(output, group=group))


def split(model: nn.Module) -> None:
    for block in model.transformer.h:
        split_pair(block.attn.c_attn, block.attn.c_proj, fused=3)
        split_pair(block.mlp.c_fc, block.mlp.c_proj, fused=1)
        block.attn.split_size //= size
        block.attn.num_heads //= size
    vocabulary = len(model.lm_head.weight)
    model.lm_head.weight = our_share(
        nn.functional.pad(model.lm_head.weight, (0, 0, 0, -vocabulary % size)), 0
    )

    def gather_logits(_: nn.Module, __: object, ours: Tensor) -> Tensor:
        dist.all_gather(parts := [torch.empty_like(ours) for _ in range(size)], ours, group)
        return torch.cat(parts, -1)[..., :vocabulary]

    model.lm_head.register_forward_hook(gather_logits)


def generate(on: dist.ProcessGroup) -> Tensor:
    global group
    group = on
    return model.generate(**prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor([seconds], dtype=torch.float64), dist.ReduceOp.MAX)
    return value.item()


model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
model.generation_config.pad_token_id = model.config.eos_token_id
prompt = AutoTokenizer.from_pretrained(MODEL)("The best way to add up many numbers is", return_tensors="pt")
unsplit = generate(group)
split(model)
assert all(generate(it).equal(unsplit) for it in groups)
times = race([lambda it=it: generate(it) for it in groups], slowest, 0, rounds=5)
if rank == 0:
    row("microseconds for a token: Ringfold's / Gloo's", cell(*(time / TOKENS for time in times)))
dist.destroy_process_group()
