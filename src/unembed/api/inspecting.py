"""The methods of a `Model` that show its predictions, its activations and its embeddings."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np

from unembed.api.keywords import InspectKeywords, ProgressCallback, expand_keywords
from unembed.arrays import Floats
from unembed.engine.batch import run_in_order
from unembed.engine.requests import project
from unembed.errors import InputError
from unembed.loaded_model import LoadedModel
from unembed.prompts import Prompt
from unembed.settings.call import SETTINGS, Settings

if TYPE_CHECKING:
    from unembed.batch.results import BatchResults
    from unembed.batch.rows import Row
    from unembed.results.inspection import Inspection
    from unembed.results.vocabulary import Similarity


class InspectingMethods(LoadedModel):
    @expand_keywords
    def inspect(
        self, prompt: Prompt, *, progress: ProgressCallback | None = None, **settings: Unpack[InspectKeywords]
    ) -> "Inspection":
        """Return the `top` next tokens (10 by default, 0 for all). Only sampling settings that are given apply.

        With those and a `seed`, each position's `draw` shows which token that seed draws, and how narrowly.

        Args:
            tokens: Texts or token ids whose probability to report. The first is the target that the analyses below
                explain, which is otherwise the likeliest token.
            versus: Explain the logit difference between the target and this token.
            positions: Report the "last" position of the prompt, or "all".
            layers: Add the logit lens, which is the prediction after each block.
            explain: Add the arithmetic from the final hidden state to the probability.
            heads: Add each attention head's direct logit attribution.
            attention: Add the attention patterns of these heads or blocks, such as "9.6".
            experts: Add the experts that each block chooses, in a mixture of experts.
            sweep: Ablate each of the "heads", "blocks", "tokens", "positions" or "neurons" in turn, and report the
                change in the target logit.
            sweep_site: Make a sweep of positions change each block's "attn" or "mlp", and not the residual stream.
            patch_from: Make the sweep patch in the activations of this other prompt.
            noise: Causal tracing: add noise to the embeddings, and make a sweep of positions restore each site.
            subject: The part of the prompt that gets the noise, which is otherwise all of it.
            to: Path patching: let each swept head's change reach only these sites, such as "9.6.q".
            why: Add the prompt tokens, heads and neurons that the prediction depends on most.
            sites: Return the activations at these sites, such as "9.mlp".
            logits: Return the logits of the whole vocabulary.
            progress: A function that is called with the amount done and the total.
        """
        from unembed.interpret.inspector import Inspector
        from unembed.interpret.request import split_keywords

        inspector = Inspector(self, prompt, *split_keywords(settings))
        return self.engine.run_reporting(inspector.work(progress=progress is not None), progress)

    @expand_keywords
    def inspect_batch(
        self,
        rows: "Iterable[Row]",
        *,
        column: str | None = None,
        template: str | None = None,
        first_row: int = 0,
        ready: Callable[[], bool] = lambda: True,
        **settings: Unpack[InspectKeywords],
    ) -> "BatchResults[Inspection]":
        """Run `inspect` on rows as `generate_batch` takes them. A row may set `token`, `versus` and `patch_from`."""
        from unembed.batch.rows import RowReader, run_rows
        from unembed.interpret.inspector import row_starter
        from unembed.interpret.request import row_settings, split_keywords

        analyses, given = split_keywords(settings)
        reader = RowReader(row_settings(bool(analyses.sweep), analyses.noise), column, template)
        start = row_starter(self, analyses, given)
        # A sweep fills forward passes by itself, so running other rows beside it would only take memory.
        may_read_ahead = (lambda: False) if analyses.sweep or analyses.why else ready
        return run_rows(rows, reader, start, partial(run_in_order, self.engine), first_row, may_read_ahead)

    def embeddings(self, kind: Literal["input", "output", "positions"] = "input") -> Floats:
        """Return a copy of an embedding matrix, with a row for each token or position."""
        from unembed.interpret.embeddings import embedding_matrix

        return self.engine.run(embedding_matrix(self.backend, kind))

    def similar(self, token: str | int, *, top: int = 10, context: Prompt | None = None) -> "Similarity":
        """Find the `top` tokens nearest to one in the output embedding, and their probabilities after any `context`."""
        from unembed.interpret.embeddings import similar, single_token_id

        count = SETTINGS["top"].check(top)
        token_id = single_token_id(token, self.tokenizer)
        encoded = None if context is None else self.prompts.encode_for_inspection(context, Settings())
        return self.engine.run(similar(self, token_id, count, encoded))

    def project(self, hidden: Floats) -> Floats:
        """Apply the output projection to final hidden states: (rows, width) becomes logits of (rows, vocabulary)."""
        try:
            hidden = np.asarray(hidden)
        except ValueError as error:
            raise InputError(f"Hidden states must be an array ({error}).") from error
        width = self.checkpoint.spec.width
        if hidden.ndim != 2 or hidden.shape[1] != width or not len(hidden) or hidden.dtype.kind not in "fi":
            raise InputError(f"Hidden states must be numbers in the shape (rows, {width}), not {hidden.shape}.")
        return np.stack([row.values for row in self.engine.run(project(hidden))])
