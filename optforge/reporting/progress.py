"""A progress bar for work that is not a training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Show = Callable[[str, float, float], None]  # what is going on, how much is done, and of how much


@contextmanager
def progress() -> Iterator[Show]:
    """Drawn only on a terminal."""
    console = Console(stderr=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda text, done, total: bar.update(task, description=text, completed=done, total=total)
