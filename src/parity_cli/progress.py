"""Shows that long work is moving, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from parity_cli.reports.safe_text import log_safe

Progress = Callable[[str, int, int], None]

_QUIET_SECONDS = 2.0
_LOG_EVERY_SECONDS = 10.0


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield `update(what, done, total)`: a spinner on a terminal, and a line now and then in a log."""
    due = time.monotonic() + (_QUIET_SECONDS if sys.stderr.isatty() else _LOG_EVERY_SECONDS)
    status = None

    with ExitStack() as stack:

        def update(what: str, done: int, total: int) -> None:
            nonlocal due, status
            if time.monotonic() < due:
                return
            text = log_safe(f"{what}: {done:,} of {total:,}" if total else f"{what} ...")
            if not sys.stderr.isatty():
                print(text, file=sys.stderr, flush=True)
                due = time.monotonic() + _LOG_EVERY_SECONDS
                return
            from rich.console import Console
            from rich.text import Text

            status = status or stack.enter_context(Console(stderr=True).status("", spinner="line"))
            status.update(Text(text))

        yield update
