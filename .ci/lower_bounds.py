"""Print each lower bound in pyproject.toml as a constraint for pip: `a>=1.2` becomes `a==1.2`.

Exact versions, because a resolver that merely prefers old ones passes over a bound that is false.
"""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if bound := re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement):
            print(f"{bound[1]}=={bound[2]}")
