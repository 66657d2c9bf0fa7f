"""Draws docs/benchmarks.png from the pool's table in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| [\d.,]+ \| (.+?): [\d.,]+ \| ([\d.]+): (met|MISSED) \(≤ ([\d.]+)\) \|$", re.M)

rows = ROW.findall((DOCS / "benchmarks.md").read_text().partition("## The pool")[2].partition("\n## ")[0])[::-1]
labels = [re.sub(r"`|, (s|ms|MB|µs an? \w+)$", "", title) + f"  ÷ {peer.strip('`')}" for title, peer, *_ in rows]
ratios, places = [float(row[2]) for row in rows], range(len(rows))
figure, axes = plt.subplots(figsize=(11, 0.3 * len(rows) + 1), layout="constrained")
axes.barh(places, ratios, color=["#1976d2" if row[3] == "met" else "#e08a00" for row in rows])
axes.plot([float(row[4]) for row in rows], places, "k|", markersize=12, label="target")
axes.axvline(1, color="gray", linewidth=0.7)
axes.set_yticks(places, labels, fontsize=9)
axes.set_xlabel("Ours over the peer's. Shorter is better; orange misses its target.")
axes.margins(y=0.01)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="lower right", frameon=False)
figure.savefig(DOCS / "benchmarks.png", dpi=90)
