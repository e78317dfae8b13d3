from dataclasses import dataclass, field

import torch
from beartype import beartype
from jaxtyping import Bool, Float, Int, jaxtyped
from torch import Tensor

from prime_rl.utils.utils import import_object
