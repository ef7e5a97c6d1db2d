"""Draw the README's picture from the run that `make run` leaves. Usage: front_page.py RUN_FOLDER"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from tables import save

from fedrac.report.drawing import COLOURS, MUTED, house_style
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics

run = Path(sys.argv[1])
metrics, clients = list(read_metrics(run)), RunFolder(run).read_evaluation()["clients"]
with house_style():
    figure = Figure(figsize=(10.5, 2.9))
    curve, spread = figure.subplots(1, 2)
    for name, label, look in (
        ("train_return", "the round's 6 cars, exploring", {"color": MUTED, "lw": 0.9}),
        ("eval_return", "all 60 cars", {"color": COLOURS[0], "marker": "o", "ms": 4}),
    ):
        points = [(record["round"], record[name]) for record in metrics if name in record]
        curve.plot(*zip(*points, strict=True), label=label, **look)
    curve.set(title="One policy for 60 Mountain Cars", xlabel="round", ylabel="mean return")
    curve.legend(loc="lower right")
    shifts, returns = zip(
        *((car["params"]["shift"], car["return"]) for car in clients), strict=True
    )
    spread.scatter(shifts, returns, color=COLOURS[0], s=18, alpha=0.75, lw=0)
    spread.set(title="Each car's return at the end", xlabel="the constant added to its action")
    save(figure, "mountain-cars")
