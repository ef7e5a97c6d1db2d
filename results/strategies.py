"""Draw the built-in strategies' figure in docs/results.md, and rewrite the table under it."""

from matplotlib.figure import Figure
from panels import put_under_figure
from tables import HERE, column, grouped, read_rows, save

from fedrac.report.drawing import COLOURS, house_style
from fedrac.report.pages import number

TASKS = {"unlike-cars": "60 high cars", "unlike-cheetahs": "12 Half Cheetahs"}
MEASURES = {"final": "mean of the clients", "worst": "worst client"}


def arms_on(task):
    rows = [row for row in read_rows(HERE / "strategies.csv") if row["population"] == task]
    return {mode or name: own for (mode, name), own in grouped(rows, "reference", "name").items()}


def table(tasks):
    yield "", *(head for name in TASKS.values() for head in (name, "Worst", "Traffic"))
    yield ["---"] * (1 + 3 * len(tasks))
    for arm in tasks[0]:
        cells = []
        for rows in (arms[arm] for arms in tasks):
            cells += [number(column(rows, measure).mean()) for measure in MEASURES]
            cells.append(f"{column(rows, 'bytes').mean() / 1e6:,.0f} MB")
        yield arm, *cells


def dots(tasks):
    """A dot for each seed, and a bar for their mean."""
    figure = Figure(figsize=(10.5, 3.4))
    panels = iter(figure.subplots(1, len(tasks) * len(MEASURES), sharey=True))
    for title, arms in zip(TASKS.values(), tasks, strict=True):
        for colour, (measure, label) in zip(COLOURS, MEASURES.items(), strict=False):
            axes = next(panels)
            for y, rows in enumerate(arms.values()):
                values = column(rows, measure)
                axes.plot(values, [y] * len(values), "o", ms=4, alpha=0.6, color=colour)
                axes.plot(values.mean(), y, "|", ms=13, color="black")
            axes.set(title=title, xlabel=label)
    axes.set_yticks(range(len(arms)), list(arms))
    axes.invert_yaxis()
    return figure


tasks = [arms_on(task) for task in TASKS]
with house_style():
    put_under_figure("results", "strategies", table(tasks))
    save(dots(tasks), "strategies")
