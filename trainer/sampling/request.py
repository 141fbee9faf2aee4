"""What sample.py asks for."""

from dataclasses import dataclass
from pathlib import Path

from ..files.video import VIDEO_SUFFIXES
from ..settings.base_model import ModelSource

DEFAULT_OUTPUT = Path("sample.mp4")


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """The videos that sample.py's flags ask for. The driver chooses the value of a setting that is None."""

    # The weights
    model: ModelSource
    lora: tuple[str, ...]  # files, runs' folders or URLs
    lora_scales: tuple[float, ...]
    compare: tuple[str, ...] | None  # empty if the adapters to compare are in `lora`, and None for no comparison
    transformer: Path | None

    # The inputs. There is a video for each combination of a prompt, a seed and an image.
    prompts: tuple[str, ...]
    has_prompt_file: bool
    negative_prompt: str
    seeds: tuple[int, ...]
    images: tuple[Path, ...]
    last_image: Path | None
    control: Path | None
    image_latent_scale: float | None

    # The videos
    output: Path | None
    frames: int | None
    height: int | None
    width: int | None
    fps: float | None
    num_inference_steps: int | None
    guidance_scale: float | None
    use_dynamic_cfg: bool
    solver: str
    guidance_share: float

    # Memory and speed
    mixed_precision: str | None
    memory_budget: float | None  # in GiB, as is the next
    host_memory_budget: float | None
    base_precision: str
    blocks_to_swap: int | None
    compile: bool
    dry_run: bool

    @property
    def is_comparison(self) -> bool:
        return self.compare is not None

    @property
    def is_several(self) -> bool:
        """Whether there is more than one mp4 to write. A comparison has all its prompts in one grid."""
        grid_count = 1 if self.is_comparison else len(self.prompts)
        return grid_count > 1 or len(self.seeds) > 1 or len(self.images) > 1

    @property
    def writes_to_folder(self) -> bool:
        """Whether the videos get their own names in a folder, as they do unless --output names the only one."""
        return self.is_several or self.output_path.suffix.lower() not in VIDEO_SUFFIXES

    @property
    def output_path(self) -> Path:
        return self.output or DEFAULT_OUTPUT

    @property
    def output_folder(self) -> Path:
        """The folder for videos with their own names: --output itself, unless that names a video."""
        path = self.output_path
        return path.parent if path.suffix.lower() in VIDEO_SUFFIXES else path
