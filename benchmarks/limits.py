"""Print this machine's present rate of reading memory, and its best of float32 arithmetic: python limits.py"""

import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numba
import numpy as np
from common import THREADS, seconds

from unembed.backends.cpu.target import host_target

os.environ["UNEMBED_KERNEL_TARGET"] = json.dumps(asdict(host_target()))
from unembed.backends.cpu.kernels import vector as v

HEIGHT = v.TARGET.float_heights[0]


@numba.njit(nogil=True)
def read(address, count):
    """Read two streams at once, as the kernels do, since that is faster than one."""
    data, largest = v.floats(address), v.zeros()
    for i in range(0, count // 2, v.LANES):
        for place in (data + i, data + (i + count // 2)):
            v.prefetch(place + 32 * v.LANES)
            largest = v.maximum(largest, v.load(place))
    return v.lane_max(largest)


@numba.njit(nogil=True)
def multiply(address, count):
    data = v.floats(address)
    sums, factor = v.load_rows(data, np.int64(v.LANES), HEIGHT), v.load(data)
    for _ in range(count):
        sums = v.fma(factor, factor, sums)
    v.store_rows(data, np.int64(v.LANES), sums)


def rate(function, count, amount, pick=min):
    arrays = [np.ones(1 << 27, np.float32) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda a: function(a.ctypes.data, 1), arrays))  # compiles it
        times = [seconds(lambda: list(pool.map(lambda a: function(a.ctypes.data, count), arrays))) for _ in range(40)]
    return THREADS * amount / pick(times)


flops = rate(multiply, 10**7, 2 * 10**7 * HEIGHT * v.LANES)
print(json.dumps({"flops": flops, "bytes": rate(read, 1 << 27, 4 << 27, pick=statistics.mean)}))
