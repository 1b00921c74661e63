"""GGUF files of random blocks, which cover the types that the `gguf` package can read but not write."""

import shutil
from collections import defaultdict

import gguf
import numpy as np
import torch

from support.checkpoints import reference
from support.gguf_files import converted

# Where a block's float16 scale starts, and then its minimum if it has one, in bytes. Any other byte may be anything.
HALVES = defaultdict(
    lambda: (0,),
    {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2)},
    Q2_K=(80, 82),
    Q3_K=(108,),
    Q6_K=(208,),
)


def random_blocks(kind, shape, rng):
    """Return the bytes of a tensor whose weights have a mean near 0, and keep an input's size."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // length, size), np.uint8)
    columns = np.array(HALVES[kind.name]) // 2

    def weights(halves):
        blocks.view(np.float16)[:, columns] = halves
        return gguf.dequantize(blocks, kind)

    means = [weights(unit).mean() for unit in np.eye(len(columns))]
    centred = np.array([1, *(-means[0] / mean for mean in means[1:])])
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    weights(scales * centred / weights(centred).std() / shape[-1] ** 0.5)
    return blocks.reshape(*shape[:-1], -1)


@torch.no_grad()
def with_random_blocks(folder, types):
    """Return a checkpoint as GGUF contents with random matrices, and the Transformers model with the same weights.

    `types` gives a matrix's type from its name in GGUF, or None to keep it in float32. The converter moves rows and
    columns, so a copy whose weights are their own serial numbers is converted too, to learn where each one goes.
    """
    contents, model, rng = converted(folder), reference(folder), np.random.default_rng(0)
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "conv1d" not in name]
    weights = torch.nn.utils.parameters_to_vector(matrices)
    assert len(weights) < 2**24  # so that float32 holds each number
    torch.nn.utils.vector_to_parameters(torch.arange(len(weights)).float(), matrices)
    model.save_pretrained(numbered := folder / "numbered")
    for name, numbers in converted(numbered).tensors.items():
        if numbers.ndim > 1 and "conv1d" not in name and (kind := types(name)):
            kind = gguf.GGMLQuantizationType[kind]
            contents.blocks[name] = kind, (data := random_blocks(kind, numbers.shape, rng))
            weights.numpy()[numbers.astype(int)] = gguf.dequantize(data, kind)
    torch.nn.utils.vector_to_parameters(weights, matrices)
    shutil.rmtree(numbered)
    return contents, model
