"""Imports OmegaConf, and explains the one way in which that is known to fail."""

from parity_stubs.errors import ParityError

try:
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
except Exception as error:  # antlr raises a bare Exception on a parser that another release generated
    raise ParityError(
        f"Reading YAML needs OmegaConf, which cannot be imported here ({error}). "
        "Before 2.4 it works only with antlr 4.9. Run: pip install 'omegaconf>=2.4'"
    ) from None

__all__ = ["MissingMandatoryValue", "OmegaConf", "OmegaConfBaseException", "first_line"]


def first_line(error: BaseException) -> str:
    """Return an OmegaConf error's cause, less its wrappers and the lines that locate it."""
    line = str(error).strip().partition("\n")[0]
    cause = line.rpartition("while resolving interpolation: ")[2]
    return cause.strip('"').rstrip(".")[:300] or type(error).__name__
