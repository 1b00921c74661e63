"""Read RoPE settings, in both the old `rope_scaling` form and the new `rope_parameters` form."""

import math
from dataclasses import replace

from unembed.checkpoint.config import Config
from unembed.checkpoint.spec import Rope


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(
    config: Config, section: Config, head_dim: int, theta: float, rotary_fraction: float | None = None
) -> Rope:
    """Read the RoPE settings in `section`, a part of `config`.

    `theta` and `rotary_fraction`, the part of each head that is rotated, are the family's defaults. If
    `rotary_fraction` is None, the family only ever rotates whole heads.
    """
    key = "rope_type" if section.get("rope_type") else "type"
    scaling = section.get(key, "default")
    fraction = section.number("partial_rotary_factor", config.number("partial_rotary_factor", rotary_fraction or 1.0))
    if scaling == "proportional" and head_dim % 2 == 0 and fraction <= 1:
        factor = section.number("factor", 1.0)
        pairs = int(fraction * head_dim // 2)
        return Rope(head_dim, section.number("rope_theta", theta), scaling, factor, turning_pairs=pairs)
    dims = int(head_dim * fraction)
    if rotary_fraction is None and fraction != 1:
        Config({"partial_rotary_factor": fraction}).unsupported("partial_rotary_factor")
    if dims % 2 or not 0 < dims <= head_dim:
        Config({"head_dim": head_dim}).invalid("head_dim", f"such that the rotated part ({dims}) is even and fits it")
    rope = Rope(dims, section.number("rope_theta", theta))
    if scaling == "default":
        if any(isinstance(value, dict) for value in section.values.values()):
            config.unsupported("rope_parameters", "This family takes one set of RoPE settings for all layers.")
        return rope
    if scaling not in ("linear", "llama3", "yarn", "longrope"):
        section.unsupported(
            key, "The RoPE types implemented are default, linear, llama3, yarn, longrope and proportional."
        )
    positions = config.size("max_position_embeddings")
    trained = config.size(
        "original_max_position_embeddings", section.size("original_max_position_embeddings", positions)
    )
    factor = section.number("factor", positions / trained if scaling in ("yarn", "longrope") else None)
    rope = replace(rope, scaling=scaling, factor=factor, trained_positions=trained)
    if scaling == "llama3":
        return replace(
            rope, slow_turns=section.number("low_freq_factor"), fast_turns=section.number("high_freq_factor")
        )
    if scaling == "yarn":
        return replace(
            rope,
            slow_turns=section.number("beta_slow", 1),
            fast_turns=section.number("beta_fast", 32),
            truncate=section.flag("truncate", True),
            amplitude=section.number("attention_factor", _yarn_amplitude(section, factor)),
        )
    return _long_rope(section, rope) if scaling == "longrope" else rope


def _long_rope(section: Config, rope: Rope) -> Rope:
    """Read LongRoPE's short factors. The long ones apply only beyond the trained context, which is never used."""
    divisors = section.get("short_factor")
    if not isinstance(divisors, list) or len(divisors) != rope.dims // 2:
        section.invalid("short_factor", f"a list of {rope.dims // 2} numbers, for longrope")
    growth = math.log(max(rope.factor, 1.0)) / math.log(max(rope.trained_positions, 2))
    return replace(
        rope,
        divisors=tuple(Config({"short_factor": each}).number("short_factor") for each in divisors),
        amplitude=section.number("attention_factor", math.sqrt(1 + growth)),
    )


def _yarn_amplitude(section: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if section.get("mscale") and section.get("mscale_all_dim"):
        return (1 + growth * section.number("mscale")) / (1 + growth * section.number("mscale_all_dim"))
    return 1 + growth
