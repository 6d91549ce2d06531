"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextmanager
def create_progress_bar(label: str, is_visible: bool) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction, from 0 to 1."""
    label_column = TextColumn("{task.description:<44.44}", markup=False)
    columns = label_column, BarColumn(28), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=4, disable=not is_visible) as bar:
        task_id = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task_id, completed=fraction)
