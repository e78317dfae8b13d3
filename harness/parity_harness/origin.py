"""Which upstream a result is about."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Project:
    """An upstream project. `variable` is the environment variable that names its repository."""

    name: str
    package: str
    module: str
    url: str
    variable: str


@dataclass(frozen=True)
class Origin:
    """Where upstream's code, or a recording of it, came from. A folder or a wheel has no commit."""

    project: str
    source: Literal["git", "path", "recording"]
    location: str
    rev: str | None = None
    commit: str | None = None

    @property
    def revision(self) -> str:
        """Return a short name, such as `v0.8.0 (60bc29547)`."""
        if self.commit is None:
            return self.rev or self.location
        short = self.commit[:9]
        return short if not self.rev or self.commit.startswith(self.rev.lower()) else f"{self.rev} ({short})"
