"""The records on which a packed step is timed."""

import numpy as np

from jsparse.bench.shapes import Shape
from jsparse.data.batches import Samples
from jsparse.data.packing import Packed

RECORDS = 2000


def random_records(shape: Shape, shortest: int, longest: int) -> Packed:
    """Of uniformly random lengths and ids, packed as a run would."""
    rng, model = np.random.default_rng(0), shape.model
    offsets = np.append(0, np.cumsum(rng.integers(shortest, longest + 1, RECORDS)))
    tokens = rng.integers(model.vocab_size, size=offsets[-1])
    return Packed(Samples(tokens, offsets, model.block_size, model.vocab_size), model.block_size)
