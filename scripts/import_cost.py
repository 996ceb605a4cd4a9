"""How long `import vlm_tp_patch` takes in a new interpreter, as a ratio to `import wrapt`, which it includes."""

import statistics
import subprocess
import sys

CODE = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"

runs = [
    [float(subprocess.check_output([sys.executable, "-c", CODE.format(name)])) for name in ("wrapt", "vlm_tp_patch")]
    for _ in range(41)
]
base, own = (statistics.median(column) * 1000 for column in zip(*runs))
print(f"wrapt {base:.1f} ms, vlm_tp_patch {own:.1f} ms, ratio {own / base:.2f}")
