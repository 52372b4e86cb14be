"""task=compare, and the end of a sweep."""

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

_USUAL_OBJECTIVE = "tokens_per_s"


def run_comparison(job: Job, folder: Path, results: dict[str, Any]) -> None:
    found, damaged = read_all_results([Path(path).expanduser() for path in job.compare.paths])
    for problem in damaged:
        print(f"Warning: {problem} It is left out.", file=sys.stderr)
    jobs = [(file, each) for file, each in found if each["config"].get("task") != "compare"]
    if not jobs:
        raise RecipeError(f"There is no results.json to compare under {', '.join(job.compare.paths)}.")
    theirs = {str(each["config"].get("objective", job.objective)) for _, each in jobs}
    is_given = job.objective != _USUAL_OBJECTIVE or "objective" in keys_named_in(results["arguments"])
    comparison = Comparison(jobs, job.objective if is_given or len(theirs) > 1 else next(iter(theirs)))
    results["config"]["objective"] = comparison.objective
    if len(theirs) > 1 and not is_given:
        comparison.notes.append(
            f"The jobs had different objectives ({', '.join(sorted(theirs))}), and are ranked by {job.objective}. "
            "Set objective to choose."
        )
    columns, rows = table_of(comparison)
    results["compare"] = {"rows": [dict(zip(columns, row, strict=True)) for row in rows], "notes": comparison.notes}
    write_results(results, folder)
    present(comparison, folder, job.logger)
