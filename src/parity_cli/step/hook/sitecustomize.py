"""Python imports this as it starts. A run may start any Python for some chore, so this file suits all of them."""

import os
import sys


def _start():
    # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 9):  # noqa: UP036
        from pathlib import Path

        __import__("_parity_hook").start(Path(folder))

    # This file hides the user's own sitecustomize, so step aside and import that one.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
