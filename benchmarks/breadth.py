"""Time other sizes and models beside eager PyTorch, in one process each, and print the table.

python benchmarks/breadth.py            # All cases.
python benchmarks/breadth.py lstm conv  # Those with one of these words in their names.
"""

import argparse

import systems
from systems import table
from workloads import SWEEP


def milliseconds(system, names):
    """Of a step, for each case."""
    results = systems.run(system, "measure.py", system, *names, "--device=cpu")
    return [1000 * SWEEP[r["workload"]].batch / r["samples_per_second"] for r in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    names = [name for name in SWEEP if any(word in name for word in words)]
    if not names:
        parser.error(f"the cases are: {'; '.join(SWEEP)}")
    ours, theirs = milliseconds("headrace", names), milliseconds("torch", names)
    rows = list(zip(names, ours, theirs, strict=True))
    if (loop := "hand-built While") in names:
        [fluid] = milliseconds("fluid", [loop])
        rows.append((f"{loop}, against Fluid's while op", ours[names.index(loop)], fluid))
    cells = [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}x"] for name, a, b in rows]
    print(table(["Milliseconds a step", "Headrace", "PyTorch", "Speed-up"], cells))


if __name__ == "__main__":
    main()
