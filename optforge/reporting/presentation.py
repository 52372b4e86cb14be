"""Shows a comparison: on the console, as files, and in W&B."""

from pathlib import Path

from optforge.recipe.job import LoggerSettings
from optforge.reporting.comparison import Comparison
from optforge.reporting.comparison_text import print_comparison, table_of, winner_lines
from optforge.reporting.csv_files import write_csv
from optforge.reporting.wandb_logger import WandbLogger


def present(
    comparison: Comparison, folder: Path, logger: LoggerSettings, group: str | None = None, sync: str | None = None
) -> None:
    from optforge.reporting.charts import draw_charts
    from optforge.reporting.page import write_page

    print_comparison(comparison)
    charts = draw_charts(comparison)
    files = [write_csv(folder / "comparison.csv", *table_of(comparison)), write_page(comparison, charts, folder)]
    pictures = {name: folder / f"{name}.png" for name in charts}
    for name, chart in charts.items():
        chart.savefig(pictures[name], dpi=110)
    print(f"Comparison: {files[1]} (and .csv)", flush=True)
    if logger.kind == "wandb":
        run = WandbLogger(logger, {"objective": comparison.objective}, folder, "summary", group, "compare")
        run.log_comparison(*table_of(comparison), pictures)
        winner = comparison.winner
        run.finish({"winner": winner.command if winner else None}, True, files, sync)
    print(*winner_lines(comparison), sep="\n", flush=True)
