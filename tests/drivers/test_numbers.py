"""A guest computes what the host does."""

import numpy as np
import pytest

# Each result is exact, or is compared within the rounding that another order of operations gives.
COMPUTE = """
import hashlib, math, zlib
import numpy as np

def compute():
    random, exact, close = np.random.RandomState(0), {}, {}
    for size in (52, 5000):
        for kind in ("f8", "f4", "i8", "i4", "u2"):
            x = (random.random_sample(size) * 60000).astype(kind)
            index = random.randint(0, size, size)
            exact[f"{size} of {kind}"] = [
                x[np.argsort(x)], np.sort(x), x[np.argpartition(x, 20)[20]], np.partition(x, 20)[20],
                x.take(index), np.unique(x), np.searchsorted(np.sort(x), x), x.argmax(), x[::3].min(),
                np.where(x > 30000, x, 0), x + x[::-1], x // 7, np.sqrt(x.astype("f8")), x.astype("i8") >> 3,
            ]
    x, matrix = random.random_sample(300) + 0.1, random.random_sample((24, 24)) + 4 * np.eye(24)
    for name in ("exp", "log", "sin", "cos", "tanh", "cumsum", "std"):
        close[name] = [getattr(np, name)(x[::3]), getattr(np, name)(x.astype("f4"))]
    close["algebra"] = [
        matrix @ matrix, matrix.astype("f4") @ matrix.astype("f4"), np.linalg.solve(matrix, x[:24]),
        np.linalg.svd(matrix, compute_uv=False), np.linalg.eigvalsh(matrix + matrix.T), abs(np.fft.fft(x)),
    ]
    exact["plain"] = [zlib.crc32(x.tobytes()), pow(3, 1 << 90, (1 << 61) - 1), math.fsum(x)]
    return (
        {name: [hashlib.sha256(np.array(one).tobytes()).hexdigest() for one in all] for name, all in exact.items()},
        {name: [np.ravel(one).tolist() for one in all] for name, all in close.items()},
    )
"""


@pytest.mark.core
def test_numerical_results_are_the_hosts(kernel):
    exec(COMPUTE, host := {})
    kernel.run(COMPUTE, timeout=600)
    (exact, close), (our_exact, our_close) = kernel.value("compute()"), host["compute"]()
    assert exact == our_exact
    for name, ours in our_close.items():
        for theirs, one in zip(close[name], ours, strict=True):
            np.testing.assert_allclose(theirs, one, rtol=1e-5, atol=1e-6, err_msg=name)
