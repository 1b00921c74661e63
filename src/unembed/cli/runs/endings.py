"""What to say of a text that a limit cut short."""

from unembed.results.generation import Generation


def unmet_constraint(result: Generation) -> str | None:
    """An error, since the text is not what was asked for."""
    if result.matched is False and result.finish_reason == "context":
        context = f"The model's context of {result.usage.total_tokens:,} tokens"
        return f"{context} ended before the constraint was met. Shorten the prompt, or what must follow it."
    if result.matched is False:
        return "The output reached its limit before the constraint was met. Raise -n, or bound the pattern."
    return None


def cut_short(result: Generation) -> str | None:
    """A notice. A plain continuation is expected to run to its token limit, but an answer is not."""
    if result.matched is False:
        return None
    if result.finish_reason == "context":
        return f"Stopped at the end of the model's context of {result.usage.total_tokens:,} tokens. --slide goes on."
    if result.finish_reason == "length" and result.is_answer:
        return f"The answer was cut at the limit of {result.usage.completion_tokens:,} tokens. Raise -n for the rest."
    return None
