"""The options with which every kernel is compiled and launched.

GPUs from Hopper on have programmatic dependent launch (PDL), with which a kernel starts to read its weights while
the last one finishes. So a kernel calls `wait_for_inputs` before it reads anything that another kernel wrote, and
before it writes anything at all.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# These arguments change from pass to pass, and Triton would compile a kernel again for some of their values.
kernel: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=["rows", "splits"])


@cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """Return the keyword arguments that every launch on this device takes."""
    has_pdl = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"PDL": has_pdl, "launch_pdl": has_pdl}


@kernel
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
