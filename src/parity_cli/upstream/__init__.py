"""Where upstream's source comes from: a commit, a working tree or a wheel."""

from parity_cli.upstream.source import Upstream, open_repository, open_upstream

__all__ = ["Upstream", "open_repository", "open_upstream"]
