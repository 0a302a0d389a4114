"""`python -m benchmarks.report RESULTS`: tables and a chart of saved results."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]
Jobs = dict[str, list[Result]]
INTERFACES = [
    *("torch eager", "torch compile"),
    *("tensorflow xla", "tensorflow graph", "tensorflow eager"),
    "jax jit",
]
BEHIND = 1.05
ROOM_FOR_TWICE = 2.2  # In floors. A peer under this cannot be beaten twice over.


def fastest_peer(results: list[Result]) -> Result | None:
    peers = [result for result in results if result["name"] != "kerasops"]
    return min(peers, key=lambda result: result["seconds"], default=None)


def ours(results: list[Result]) -> dict[str, Result]:
    return {result["interface"]: result for result in results if result["name"] == "kerasops"}


def floors(result: Result) -> float:
    return result["seconds"] / result["floor"]


def timed_interfaces(jobs: Jobs) -> list[str]:
    return [name for name in INTERFACES if any(name in ours(results) for results in jobs.values())]


def cell(result: Result | None) -> str:
    if result is None:
        return "-"
    return f"{result['seconds'] * 1e6:,.0f}" + (
        f" ({floors(result):.2f})" if result["target"] else ""
    )


def print_table(head: list[str], rows: list[list[str]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def print_jobs(jobs: Jobs) -> None:
    interfaces, rows = timed_interfaces(jobs), []
    for job, results in jobs.items():
        peer, own = fastest_peer(results), ours(results)
        largest = max(own.values(), key=lambda result: result["peak_bytes"])
        rows.append(
            [
                job,
                f"{largest['target']:.2f}" if largest["target"] else "-",
                *[cell(own.get(interface)) for interface in interfaces],
                f"{cell(peer)}, {peer['name']}, {peer['interface']}" if peer else "-",
                ", ".join(f"{r['peak_bytes'] / 2**20:,.0f}" for r in (largest, peer) if r),
            ]
        )
    print_table(["Job", "Target", *interfaces, "Fastest peer", "MiB, ours and the peer's"], rows)


def print_summary(jobs: Jobs) -> None:
    """Each interface against the fastest peer on any."""
    rows = []
    for interface in timed_interfaces(jobs):
        pairs = [
            (ours(results)[interface], peer)
            for results in jobs.values()
            if interface in ours(results)
            and results[0]["target"]
            and (peer := fastest_peer(results))
        ]
        gains = [p["seconds"] / own["seconds"] for own, p in pairs if floors(p) >= ROOM_FOR_TWICE]
        if pairs:
            rows.append(
                [
                    interface,
                    str(len(pairs)),
                    f"{statistics.median(floors(own) for own, _ in pairs):.2f}",
                    str(sum(floors(own) <= own["target"] for own, _ in pairs)),
                    str(sum(own["seconds"] > BEHIND * peer["seconds"] for own, peer in pairs)),
                    f"{statistics.geometric_mean(gains):.2f} over {len(gains)}" if gains else "-",
                ]
            )
    head = ["Interface", "Jobs", "Median, in floors", "On target", "Over 5% behind a peer"]
    print_table([*head, f"Speed-up on peers above {ROOM_FOR_TWICE} floors"], rows)


def worst(jobs: Jobs, count: int) -> Jobs:
    """Those furthest from their target on their best interface."""

    def miss(job: str) -> float:
        return min(floors(own) / (own["target"] or 1) for own in ours(jobs[job]).values())

    return {job: jobs[job] for job in sorted(jobs, key=miss, reverse=True)[:count]}


def draw(jobs: Jobs, path: Path) -> None:
    shown = {
        job: results
        for job, results in jobs.items()
        if results[0]["target"] and fastest_peer(results)
    }
    figure = Figure(figsize=(9, 1 + 0.36 * len(shown)), layout="constrained")
    axes = figure.subplots()
    series = {
        "kerasops, upper median of its interfaces": [
            sorted(ours(results).values(), key=lambda r: r["seconds"])[len(ours(results)) // 2]
            for results in shown.values()
        ],
        "fastest peer on any interface": [fastest_peer(results) for results in shown.values()],
    }
    for shift, color, (label, results) in zip(
        (-0.2, 0.2), ("#1f6fb2", "#b8b8b8"), series.items(), strict=True
    ):
        ratios = list(map(floors, results))
        places = [row + shift for row in range(len(shown))]
        axes.bar_label(
            axes.barh(places, ratios, 0.4, label=label, color=color), fmt=" %.2f", size=7
        )
    axes.margins(x=0.08)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(shown)), shown, size=8)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.set_xlabel("Time of forward and backward, in memory floors (lower is better)")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file of `python -m benchmarks --save`")
    parser.add_argument("--chart", type=Path, help="a PNG file to write")
    parser.add_argument("--worst", type=int, metavar="COUNT", help="list only so many jobs")
    arguments = parser.parse_args()
    by_job = defaultdict(list)
    for saved in map(json.loads, arguments.results.read_text().splitlines()):
        by_job[saved["job"]].append(saved)
    print_summary(by_job)
    print_jobs(worst(by_job, arguments.worst) if arguments.worst else by_job)
    if arguments.chart:
        draw(by_job, arguments.chart)
