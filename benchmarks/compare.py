"""Time Headrace beside its peers, and print the tables. Peers are installed on first use (4 GB).

    python benchmarks/compare.py
    python benchmarks/compare.py --modes local --workloads lstm bow --systems headrace torch
    python benchmarks/compare.py --results results.json --chart docs/performance.svg

`local` is one process on all cores. `sync` and `async` are two trainers and two servers on those
same cores, over TCP; PyTorch's DDP has no servers. Each figure is the median of five rounds.
"""

import argparse
import json
import sys
from pathlib import Path

import systems
from measure import ROUNDS
from systems import TITLES, table
from workloads import WORKLOADS

MODES = {
    "local": ("headrace", "fluid", "torch", "tf"),
    "sync": ("headrace", "fluid", "torch"),
    "async": ("headrace", "fluid", "paddle", "tf"),
}
# Each of Headrace's modes is held against the peers in these.
RIVALS = {"local": ("local",), "sync": ("sync", "async")}
HEADINGS = {"local": "One process", "sync": "Two trainers and two servers"}


class Results:
    """What has been measured. With a path it outlasts the run, so cells can be timed in parts."""

    def __init__(self, path):
        self._path = path
        self.cells = json.loads(path.read_text()) if path and path.exists() else {}

    def add(self, key, result):
        self.cells[key] = result
        if self._path:
            self._path.write_text(json.dumps(self.cells, indent=1) + "\n")

    def get(self, mode, system, workload, what="samples_per_second"):
        return self.cells.get(f"{mode} {system} {workload}", {}).get(what)

    def best_peer(self, mode, workload):
        peers = [(m, system) for m in RIVALS[mode] for system in MODES[m] if system != "headrace"]
        return max(self.get(*peer, workload) or 0 for peer in peers)


def tables(results):
    def row(title, figure, form):
        return [title, *(form.format(x) if (x := figure(name)) else "" for name in WORKLOADS)]

    def over(a, b):
        return a and b and a / b

    def speeds(mode, system):
        title = TITLES[system] + ("" if mode == "local" else f", {mode}")
        return row(title, lambda name: results.get(mode, system, name), "{:,.0f}")

    def ratio(title, mode, other):
        return row(title, lambda w: over(results.get(mode, "headrace", w), other(w)), "{:.2f}x")

    def lead(mode):
        return ratio("Headrace over the best peer", mode, lambda w: results.best_peer(mode, w))

    def share_of_ceiling(name):
        speed, ceiling = results.get("local", "headrace", name), results.cells.get("ceiling")
        bound = name in ("ctr", "mlp") and speed and ceiling
        return bound and speed * WORKLOADS[name].matmul_flops() / ceiling["flops"]

    def memory(system):
        title = f"Peak memory of {TITLES[system]}, MB"
        return row(
            title, lambda w: over(results.get("local", system, w, "peak_bytes"), 1e6), "{:,.0f}"
        )

    extras = {
        "local": [
            row("Its share of the BLAS ceiling", share_of_ceiling, "{:.0%}"),
            *map(memory, ("headrace", "torch")),
        ],
        "sync": [
            ratio("Headrace over Fluid, sync", "sync", lambda w: results.get("sync", "fluid", w))
        ],
    }
    for mode, modes in RIVALS.items():
        rows = [
            *(speeds(m, system) for m in modes for system in MODES[m]),
            lead(mode),
            *extras[mode],
        ]
        if filled := [cells for cells in rows if any(cells[1:])]:
            yield table([f"{HEADINGS[mode]}: samples per second", *WORKLOADS], filled)
    if "ceiling" in results.cells:
        yield f"The BLAS ceiling is {results.cells['ceiling']['flops'] / 1e9:.0f} GFLOP/s."


def draw(results, path):
    """Each system's speed over that of the best peer. A peer is shown in its fastest mode."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    colours = dict(
        zip(TITLES, ["#0b6fb8", "#555555", "#8a8a8a", "#d9a441", "#c4c4c4"], strict=True)
    )
    handles = {}
    for panel, (mode, modes) in zip(panels, RIVALS.items(), strict=True):
        for k, name in enumerate(WORKLOADS):
            speeds = {s: max(results.get(m, s, name) or 0 for m in modes) for s in TITLES}
            speeds["headrace"], best = (
                results.get(mode, "headrace", name),
                results.best_peer(mode, name),
            )
            shown = [(system, speed / best) for system, speed in speeds.items() if speed and best]
            for place, (system, ratio) in enumerate(shown):
                x = k + 0.17 * (place - (len(shown) - 1) / 2)
                handles[TITLES[system]] = bar = panel.bar(x, ratio, 0.16, color=colours[system])
                if system == "headrace":
                    panel.bar_label(bar, fmt="%.1fx")
        panel.set(title=HEADINGS[mode], xticks=range(len(WORKLOADS)), xticklabels=list(WORKLOADS))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed over the best peer")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, choices in {"modes": MODES, "systems": TITLES, "workloads": WORKLOADS}.items():
        parser.add_argument(f"--{name}", nargs="*", choices=choices, default=list(choices))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--results", type=Path, help="a JSON file that keeps and gathers the cells")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw; needs matplotlib")
    args = parser.parse_args()
    cells = [
        (mode, system, name)
        for name in args.workloads
        for mode in args.modes
        for system in MODES[mode]
        if system in args.systems and (system != "paddle" or name in ("bow", "ctr"))
    ]
    for _, system, _ in cells:
        systems.interpreter(system)
    if any(mode != "local" for mode, _, _ in cells):
        systems.isolate()

    results = Results(args.results)
    if any(cell[:2] == ("local", "headrace") for cell in cells):
        results.add("ceiling", systems.run("headrace", "ceiling.py")[0])
    for mode, system, name in cells:
        results.add(f"{mode} {system} {name}", systems.run_job(system, mode, name, args.rounds))
        print(f"{mode} {system} {name}: {results.get(mode, system, name):,.0f}", file=sys.stderr)
    print(*tables(results), sep="\n\n")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
