"""Run a small language model and see what it predicts.

>>> import unembed
>>> model = unembed.load("gpt2")
>>> model.generate("The cat sat on the", max_tokens=1, temperature=0).text
' floor'
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unembed.errors import CheckpointError, InputError, UnembedError

if TYPE_CHECKING:
    from unembed.analysis.comparison import Comparison
    from unembed.analysis.explanation import Explanation
    from unembed.analysis.inspection import Inspection
    from unembed.analysis.predictions import Prediction
    from unembed.analysis.scores import Ranking, Score
    from unembed.analysis.similarity import Similarity
    from unembed.analysis.tree import Tree
    from unembed.api import Model, load
    from unembed.conversation import Conversation
    from unembed.decoding.distribution import Candidate
    from unembed.decoding.events import Generation, Step, Token
    from unembed.tables import read_table
    from unembed.text.tokenization import Tokenization, tokenize

__version__ = "0.3.0.dev0"
__all__ = [
    "Candidate",
    "CheckpointError",
    "Comparison",
    "Conversation",
    "Explanation",
    "Generation",
    "InputError",
    "Inspection",
    "Model",
    "Prediction",
    "Ranking",
    "Score",
    "Similarity",
    "Step",
    "Token",
    "Tokenization",
    "Tree",
    "UnembedError",
    "load",
    "read_table",
    "tokenize",
]
_HOMES = (
    "decoding.events",
    "api",
    "analysis.scores",
    "analysis.inspection",
    "analysis.tree",
    "analysis.comparison",
    "analysis.similarity",
    "text.tokenization",
    "tables",
    "conversation",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` doesn't wait for NumPy."""
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"{__name__}.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
