"""What a model records of the decision that is taken from it, and of how its inputs may move."""

import dataclasses
from typing import Any

from deel_style_lip.data import record
from deel_style_lip.data.encoding import Encoding

TASKS = ("classes", "labels", "pixels", "regression")
_KEY, _FORMAT = "certification", 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `certify` that say what is certified. `None` leaves one open.

    Attributes:
        task, threshold, tolerance, norm, ignore_class: as for `certify`.
        names: of the classes; or of the outputs, for labels and regression.
        epsilon: the radius that the model was trained for.
        temperature: that of `calibrate`.
    """

    task: str | None = None
    threshold: Any = None
    tolerance: Any = None
    norm: str | None = None
    ignore_class: int | None = None
    names: Any = None
    epsilon: float | None = None
    temperature: float | None = None

    @classmethod
    def of_model(cls, model: Any) -> "Settings":
        """Those that a recipe or the command has recorded."""
        metadata = record.metadata_of(model)
        saved = record.read_entry(metadata, _KEY, _FORMAT) or {}
        own = cls(**{key: value for key, value in saved.items() if key != "format"})
        if encoding := Encoding.from_metadata(metadata):
            classes = cls("classes", names=encoding.classes, epsilon=metadata.get("epsilon"))
            return own.over(classes) if encoding.classes else own
        return own

    def over(self, other: "Settings") -> "Settings":
        """These settings, with the other's wherever one is open."""
        if None not in (self.task, other.task) and str(self.task).lower() != other.task:
            other = Settings(tolerance=other.tolerance, norm=other.norm, epsilon=other.epsilon)
        if self.tolerance is not None:  # a recorded radius counts in the recorded tolerances
            other = dataclasses.replace(other, epsilon=1.0)
        given = {key: value for key, value in vars(self).items() if value is not None}
        return dataclasses.replace(other, **given)

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}
