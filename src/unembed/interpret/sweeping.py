"""Sets up the sweep that a call to `inspect` asks for, and records in the result how it was made."""

import math

from unembed.engine.requests import Progress, Work
from unembed.errors import SettingError
from unembed.interpret.request import InspectRequest
from unembed.interpret.sweeps import sweep_for
from unembed.interpret.sweeps.noise import EmbeddingNoise
from unembed.interpret.sweeps.sweep import SweepInputs
from unembed.results.inspection import Inspection, Noise, Patching
from unembed.results.interpretability import TargetLogit


class SweepAnalysis:
    """The constructor rejects bad input. `plain` has the prompt and its interventions, and nothing to patch in."""

    def __init__(self, kind: str, analyses: InspectRequest, plain: SweepInputs) -> None:
        model, settings, ids = plain.model, plain.settings, plain.ids
        self._kind = kind
        self._noise = EmbeddingNoise(model, ids, analyses.subject, settings.seed or 0) if analyses.noise else None
        source = ids if analyses.noise else None
        if analyses.patch_from is not None:
            source = model.prompts.encode_for_inspection(analyses.patch_from, settings).ids
            if len(source) != len(ids):
                raise SettingError(
                    f"The prompt has {len(ids)} tokens and `patch_from` has {len(source)}. Activations are patched "
                    "position by position, so the two need equally many."
                )
        if source and settings.mean_from and not settings.ablate:
            raise SettingError("A sweep that patches has no use for `mean_from`, which is for ablation.")
        self._sweep = sweep_for(kind, plain._replace(source=source, part=analyses.sweep_site, to=analyses.to))

    def add_to(self, result: Inspection, target: TargetLogit, progress: bool) -> Work[None]:
        inputs, noise = self._sweep.inputs, self._noise
        deviation, corruptions = noise.draw() if noise else (0.0, [()])
        found = yield from self._sweep.run(target, Progress if progress else None, corruptions)
        result.sweep = found.effects
        result.sweep_kind = self._kind
        result.to = list(inputs.to) or None
        if noise:
            noisy = found.base.logit, math.exp(found.base.logprob)
            result.noise = Noise(list(noise.positions), deviation, len(corruptions), noise.seed, *noisy)
        elif inputs.source and found.source:
            tokens = [inputs.model.tokenizer.piece(token).text for token in inputs.source]
            result.patch_from = Patching(inputs.source, tokens, found.source.logit, math.exp(found.source.logprob))
