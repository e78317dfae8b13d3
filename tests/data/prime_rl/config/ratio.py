from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from prime_rl.utils.config import BaseConfig


class LossConfig(BaseConfig):
    type: Literal["default"] = "default"
    ratio_type: Annotated[Literal["token", "sequence"], Field(description="What a ratio spans.")] = "token"
    token_mask_high: Annotated[float, Field(ge=0)] = 8.0
    token_mask_low: Annotated[float, Field(ge=0)] = 0.125
    sequence_clip_high: Annotated[float, Field(ge=0)] = 10.0
    geo_mask_high: Annotated[float, Field(ge=0)] = 10.0
    geo_mask_low: Annotated[float, Field(ge=0)] = 0.1
    sequence_mask_low: Annotated[float, Field(ge=0)] = 0.0
    sequence_mask_high: Annotated[float, Field(ge=0)] = 100.0
    adv_tau: Annotated[float, Field(ge=0)] = 1.0
    teacher_tau: Annotated[float, Field(ge=0)] = 0.0
    kl_tau: Annotated[float, Field(ge=0)] = 0.0

    @model_validator(mode="after")
    def ordered(self):
        for span in ("token", "geo", "sequence"):
            if getattr(self, f"{span}_mask_low") >= getattr(self, f"{span}_mask_high"):
                raise ValueError(f"The {span} bounds are the wrong way round.")
        return self


class CustomLossConfig(BaseConfig):
    type: Literal["custom"] = "custom"
    import_path: Annotated[str, Field(description="A dotted name.")]
    kwargs: Annotated[dict[str, Any], Field(default_factory=dict)]


LossConfigType = LossConfig | CustomLossConfig
