"""Print the most float32 operations per second that BLAS reaches here, as JSON."""

import json
import timeit

import numpy as np

SIZE = 2048

if __name__ == "__main__":
    a, b, out = np.random.default_rng(0).random((3, SIZE, SIZE), np.float32)
    seconds = min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=8))
    print(json.dumps({"flops": 2 * SIZE**3 / seconds}))
