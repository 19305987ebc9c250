"""What the sections of the schema are made of."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field

Count = Annotated[int, Field(gt=0)]
Size = Annotated[ByteSize, Field(gt=0), AfterValidator(int)]
Index = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
CountOrOff = Annotated[int, Field(ge=-1)]
FloatType = Literal["bfloat16", "float32"]


def key(description: str, default: Any = ..., **options: Any) -> Any:
    return Field(default, description=description, **options)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)


class Vocabulary(Section):
    vocab_size: Count | None = key("Rows of the embedding. Unset: the tokenizer's size.", None)
