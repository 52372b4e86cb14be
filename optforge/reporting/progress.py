"""A progress bar for work that is not a training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

# It is called with what is going on, how much is done, and how much there is in all.
Show = Callable[[str, float, float], None]


@contextmanager
def progress() -> Iterator[Show]:
    """Yields a function that updates a progress bar on stderr. The bar is drawn only on a terminal."""
    console = Console(stderr=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)

        def show(text: str, done: float, total: float) -> None:
            bar.update(task, description=text, completed=done, total=total)

        yield show
