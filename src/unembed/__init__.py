"""Run a small language model and see what it predicts.

>>> import unembed
>>> model = unembed.load("gpt2")
>>> model.generate("The cat sat on the", max_tokens=1, temperature=0).text
' floor'
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unembed.errors import CheckpointError, InputError, UnembedError
from unembed.results.base import Result

if TYPE_CHECKING:
    from unembed.api.conversation import Conversation
    from unembed.api.model import Model, load
    from unembed.api.tokenization import tokenize
    from unembed.batch.tables import read_table
    from unembed.decoding.stream import Step
    from unembed.decoding.tree import Tree
    from unembed.interpret.summary import summarize
    from unembed.results.candidates import Candidate, Contender, Prediction
    from unembed.results.comparison import Comparison
    from unembed.results.generation import Generation, Token
    from unembed.results.inspection import Inspection
    from unembed.results.interpretability import Explanation
    from unembed.results.scores import Ranking, Score
    from unembed.results.summary import Summary
    from unembed.results.tool_calls import ToolCall
    from unembed.results.vocabulary import Similarity, Tokenization

__version__ = "0.3.0.dev0"
__all__ = [
    "Candidate",
    "CheckpointError",
    "Comparison",
    "Contender",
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
    "Summary",
    "Token",
    "Tokenization",
    "ToolCall",
    "Tree",
    "UnembedError",
    "load",
    "read_table",
    "summarize",
    "tokenize",
]
_PUBLIC_MODULES = {
    "api.conversation": ["Conversation"],
    "api.model": ["Model", "load"],
    "api.tokenization": ["tokenize"],
    "batch.tables": ["read_table"],
    "decoding.stream": ["Step"],
    "decoding.tree": ["Tree"],
    "interpret.summary": ["summarize"],
    "results.candidates": ["Candidate", "Contender", "Prediction"],
    "results.comparison": ["Comparison"],
    "results.generation": ["Generation", "Token"],
    "results.inspection": ["Inspection"],
    "results.interpretability": ["Explanation"],
    "results.scores": ["Ranking", "Score"],
    "results.summary": ["Summary"],
    "results.tool_calls": ["ToolCall"],
    "results.vocabulary": ["Similarity", "Tokenization"],
}
# Results are drawn by the views, which import them, so they are told from here where to find those.
Result.load_renderer = staticmethod(lambda: import_module("unembed.views.results"))


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `--help` doesn't wait for NumPy."""
    for module, names in _PUBLIC_MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
