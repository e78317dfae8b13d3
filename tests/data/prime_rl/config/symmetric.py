from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field


class DefaultLossConfig(BaseModel):
    type: Literal["default"] = "default"
    ipo_mask_low: Annotated[float, Field(ge=0, description="How far a probability may fall.")] = 0.2
    ipo_mask_high: Annotated[float, Field(ge=0, description="How far a probability may rise.")] = 0.2
    adv_tau: Annotated[float, Field(ge=0)] = 1.0
    teacher_tau: Annotated[float, Field(ge=0)] = 0.0
    kl_tau: Annotated[float, Field(ge=0)] = 1e-3


class SFTLossConfig(BaseModel):
    type: Literal["sft"] = "sft"


class CustomLossConfig(BaseModel):
    type: Literal["custom"] = "custom"
    import_path: str
    kwargs: Annotated[dict[str, Any], Field(default_factory=dict)]


LossConfig: TypeAlias = Annotated[DefaultLossConfig | SFTLossConfig | CustomLossConfig, Field(discriminator="type")]
