"""Draw speed per user against total throughput, a panel for each machine, from the files of `targets --json`."""

import argparse
import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

Curve = dict[int, float]  # tokens a second in all, by clients


def read(files: list[Path], gpu_peer: str) -> dict[str, dict[tuple[bool, str], Curve]]:
    """By machine, and then by whether it is a peer's and by label. Rows count if their names end in their clients."""
    machines = defaultdict(lambda: defaultdict(dict))
    for file in files:
        for name, row in json.loads(file.read_text()).items():
            named = re.fullmatch(r"(?:(.+), )?(\d+) clients?", name)
            if not named:
                continue
            curves, weights, clients = machines[row.get("machine", file.stem)], named[1] or "GPTQ", int(named[2])
            if "rates" in row:
                if weights.startswith("Q"):  # the peer runs the same file
                    curves[False, f"batching, {weights}"][clients] = statistics.median(row["rates"])
                    curves[True, f"{row['peer']}, {weights}"][clients] = statistics.median(row["peer_rates"])
                continue
            curves[False, f"batching, {weights}"][clients] = row["value"]
            if row["peer"] == "the peer":
                curves[True, f"{gpu_peer}, {weights}"][clients] = row["peer_value"]
    return machines


def draw(machines: dict[str, dict[tuple[bool, str], Curve]], path: Path) -> None:
    figure = Figure(figsize=(5.5 * len(machines), 4.2), layout="constrained")
    for axes, (machine, curves) in zip(
        figure.subplots(1, len(machines), squeeze=False)[0], machines.items(), strict=True
    ):
        colors: dict[str, str] = {}  # by weights
        for (is_peer, label), curve in sorted(curves.items()):
            points = {clients: (total, total / clients) for clients, total in sorted(curve.items())}
            color = colors.setdefault(label.partition(", ")[2], f"C{len(colors)}")
            axes.plot(*zip(*points.values(), strict=True), "s--" if is_peer else "o-", color=color, label=label, ms=4)
            for clients, point in points.items():
                axes.annotate(str(clients), point, (4, 4), textcoords="offset points", color=color, fontsize=8)
        axes.set(title=machine, xlabel="Tokens a second in all", ylabel="Tokens a second for each client")
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(alpha=0.25)
        axes.legend(title="Points are numbers of clients", fontsize=8, title_fontsize=8)
    # The same rows then make the same small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/benchmarks.svg")
    parser.add_argument("--peer-name", default="vLLM", help="of the server that --peer named")
    arguments = parser.parse_args()
    try:
        found = read(arguments.files, arguments.peer_name)
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        parser.error(f"a file is not one that `targets --json` wrote: {error!r}")
    if not found:
        parser.error("these files hold no row of throughput")
    draw(found, arguments.output)
