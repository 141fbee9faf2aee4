"""The clips that a run uses, once they are checked."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..model.cogvideox import Shape
from .checks import DataWarning
from .rows import Rows
from .scan import BadClip
from .sources import Source, content_of


@dataclass(frozen=True)
class Footage:
    """The usable clips, and what the scan found wrong."""

    train: list[Source]
    eval: list[Source]
    faults: list[BadClip]
    unused: list[tuple[str, str]] = field(default_factory=list)  # files, each with what it seems to be
    warnings: list[DataWarning] = field(default_factory=list)
    regularisation: list[Source] = field(default_factory=list)  # of --class_data_dir
    is_held_out: bool = False  # none of the eval clips is trained on
    held_files: Collection[str] = ()  # the digests of the files that --eval_share has chosen
    rows: Rows | None = None  # of a script's dataset, in place of `train`
    row_digests: Collection[str] = ()  # of a few of those rows

    @property
    def contents(self) -> set[str]:
        """Digests of what is trained on, by which a resume knows that this is still the same project."""
        return {*self.row_digests, *map(content_of, self.train)}

    @property
    def shapes(self) -> set[Shape]:
        """The shapes that are trained on."""
        if self.rows:
            return {self.rows.shape}
        return {source.shape for source in [*self.train, *self.regularisation]}
