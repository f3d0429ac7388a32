"""The base of a request's objects whose `type` says which other fields they have."""

from typing import ClassVar, Self

from pydantic import model_validator

from batching.settings import Record


class TaggedRecord(Record):
    """A TaggedRecord stands for all types of a union, so that an error names one field and an unknown type is none."""

    required_by_type: ClassVar[dict[str, tuple[str, ...]]]
    type: str

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        for name in self.required_by_type.get(self.type, ()):
            if name not in self.model_fields_set:
                wire_name = type(self).model_fields[name].alias or name
                raise ValueError(f"The type {self.type} needs {wire_name}")
        return self
