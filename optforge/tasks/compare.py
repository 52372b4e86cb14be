"""`task=compare`: ranks earlier jobs by the results.json files that they have left."""

import sys
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.job import Job
from optforge.recipe.loading import keys_named_in
from optforge.reporting.comparison import Comparison
from optforge.reporting.comparison_text import table_of
from optforge.reporting.presentation import present
from optforge.reporting.results import read_all_results, write_results

_DEFAULT_OBJECTIVE = "tokens_per_s"


def run_comparison(job: Job, folder: Path, results: dict[str, Any]) -> None:
    """Compares the jobs under `compare.paths`, adds the table to this job's `results`, and writes both to `folder`.

    Unless the command gives an `objective`, the jobs are ranked by the one that they all had.
    """
    found, damaged = read_all_results([Path(path).expanduser() for path in job.compare.paths])
    for problem in damaged:
        print(f"Warning: {problem} It is left out.", file=sys.stderr)
    jobs = [(file, other) for file, other in found if other["config"].get("task") != "compare"]
    if not jobs:
        raise RecipeError(f"There is no results.json to compare under {', '.join(job.compare.paths)}.")

    their_objectives = sorted({str(other["config"].get("objective", job.objective)) for _, other in jobs})
    is_given = job.objective != _DEFAULT_OBJECTIVE or "objective" in keys_named_in(results["arguments"])
    if is_given:
        comparison = Comparison(jobs, job.objective)
    elif len(their_objectives) == 1:
        comparison = Comparison(jobs, their_objectives[0])
    else:
        comparison = Comparison(jobs, job.objective)
        comparison.notes.append(
            f"The jobs had different objectives ({', '.join(their_objectives)}), and are ranked by {job.objective}. "
            "Set objective to choose."
        )

    columns, rows = table_of(comparison)
    results["config"]["objective"] = comparison.objective
    results["compare"] = {"rows": [dict(zip(columns, row, strict=True)) for row in rows], "notes": comparison.notes}
    write_results(results, folder)
    present(comparison, folder, job.logger)
