"""Which tokens go into the next pass."""

from unembed.backends.base import MAX_ROWS
from unembed.engine.prefix_cache import PrefixCache
from unembed.engine.sequence import SequenceState

PREFILL_CHUNK = 72  # prompt tokens in a pass that someone's next token waits for
_WORTH_WAITING_FOR = 4  # tokens that another reading is about to compute


def _catch_up(reading: SequenceState, cache: PrefixCache) -> None:
    if len(reading.sequence) < reading.reusable:
        reading.adopt(cache.find(reading.ids, reading.reusable, reading.request.edits))


def schedule(
    readings: list[SequenceState], cache: PrefixCache, urgent: bool, oldest_first: bool
) -> dict[SequenceState, int]:
    """How many tokens each reading gets. The readings come oldest first.

    Next tokens go first, and prompts share the room that is left: the shortest first, unless `oldest_first`.
    """
    next_tokens = [reading for reading in readings if reading.is_next_token]
    prompts = [reading for reading in readings if not reading.is_next_token]
    if not oldest_first:
        prompts.sort(key=lambda reading: reading.missing)

    plan = dict.fromkeys(next_tokens[:MAX_ROWS], 1)
    room = MAX_ROWS - len(plan)
    if urgent:
        room = min(room, PREFILL_CHUNK)
    under_way = set()
    for reading in prompts:
        if not room:
            break
        _catch_up(reading, cache)
        if not reading.missing:
            continue
        end = len(reading.sequence) + _WORTH_WAITING_FOR
        prefix = reading.request.edits, tuple(reading.ids[:end])
        if prefix in under_way and end <= reading.reusable:
            continue  # it will find those tokens in the cache after this pass
        if reading.request.cacheable:
            under_way.add(prefix)
        plan[reading] = min(room, reading.missing)
        room -= plan[reading]
    return plan
