"""Print the tables of docs/results.md on the default learner and on unlike clients."""

from tables import HERE, column, curves, grouped, read_rows

from fedrac.report.pages import number


def arms_in(study):
    groups = grouped(read_rows(HERE / f"{study}.csv"), "name")
    return {name: rows for (name,), rows in groups.items()}


def spread(values):
    return f"{number(values.mean())} ({number(values.min())} to {number(values.max())})"


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def print_study(study):
    """Print each arm's last return, its worst client, its first and best ones, and its traffic."""
    for name, rows in arms_in(study).items():
        _, returns = curves(rows)
        print_row(
            name,
            spread(column(rows, "final")),
            spread(column(rows, "worst")),
            number(returns[:, 0].mean()),
            spread(returns.max(1)),
            f"{column(rows, 'bytes').mean() / 1e6:,.0f}",
        )


for study in "fleet-tasks", "other-tasks", "fleet-cars", "networks":
    print(f"\n{study}: last return, worst client, first evaluation, best evaluation, MB")
    print_study(study)
print("\nOn cars that it never met")
for name, rows in arms_in("unmet-cars").items():
    print_row(name, spread(column(rows, "final")), spread(column(rows, "worst")))
