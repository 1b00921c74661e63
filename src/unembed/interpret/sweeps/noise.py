"""The noise of causal tracing, as in "Locating and Editing Factual Associations in GPT" (Meng et al., 2022)."""

from itertools import accumulate

import numpy as np

from unembed.backends.edits import Edit
from unembed.errors import SettingError
from unembed.interpret.sweeps.runs import Edits
from unembed.loaded_model import LoadedModel

SAMPLES = 10
_STANDARD_DEVIATIONS = 3  # The noise is this many times as large as the embeddings that it is added to.


def _positions_of(subject: str, ids: list[int], model: LoadedModel) -> range:
    """Return the positions of the tokens that hold any part of the subject, where it first occurs."""
    pieces = [model.tokenizer.piece(token).bytes for token in ids]
    wanted = subject.strip().encode(errors="replace")
    start = b"".join(pieces).find(wanted)
    if start < 0 or not wanted:
        raise SettingError(f"The prompt doesn't contain the `subject` {subject[:40]!r}.")
    ends = list(accumulate(map(len, pieces)))
    return range(sum(end <= start for end in ends), 1 + sum(end < start + len(wanted) for end in ends))


class EmbeddingNoise:
    """Samples of Gaussian noise for the embeddings of a prompt's `subject`, or of all its tokens if that is None."""

    def __init__(self, model: LoadedModel, ids: list[int], subject: str | None, seed: int) -> None:
        self.positions = range(len(ids)) if subject is None else _positions_of(subject, ids, model)
        self.seed = seed
        self._backend = model.backend
        self._ids = [ids[position] for position in self.positions]

    def draw(self) -> tuple[float, list[Edits]]:
        """Return the standard deviation and each sample's edits. This reads the model, so call it within work."""
        embeddings = self._backend.rows("embed", self._ids) * self._backend.spec.embed_scale
        deviation = _STANDARD_DEVIATIONS * float(embeddings.std())
        samples = np.random.default_rng(self.seed).normal(scale=deviation, size=(SAMPLES, *embeddings.shape))
        return deviation, [(Edit("embed", sample, first_position=self.positions.start),) for sample in samples]
