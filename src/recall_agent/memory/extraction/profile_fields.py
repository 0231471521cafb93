"""Matches a claim to a field of the typed profile, whose value the model may normalize."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, PydanticSchemaGenerationError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from recall_agent.memory.facts.operations import (
    flatten_annotation,
    is_collection,
    normalize_field_name,
)


@dataclass(frozen=True)
class ProfileField:
    info: FieldInfo

    @classmethod
    def find(cls, profile: type[BaseModel] | None, key: str) -> Self | None:
        fields = profile.model_fields.items() if profile else ()
        expected = normalize_field_name(key)
        return next((cls(i) for name, i in fields if normalize_field_name(name) == expected), None)

    def parse_normalized(self, value: str) -> Any:
        """Return `value` in the field's type, or None if it is invalid or free text.

        A `str` with no description or constraint has no normal form, so it needs the user's words.
        """
        annotation, is_list = self.info.annotation, is_collection(self.info.annotation)
        is_free_text = not (self.info.description or self.info.metadata)
        if not value or (is_free_text and str in flatten_annotation(annotation)):
            return None
        field_type: Any = self.info.rebuild_annotation()
        try:
            parsed = TypeAdapter(field_type).validate_python(
                [value] if is_list else value, strict=False
            )
        except ValidationError, PydanticSchemaGenerationError:
            return None
        return next(iter(parsed)) if is_list else parsed
