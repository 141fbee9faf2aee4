"""For sample.py: what to refuse, and what to warn of, before any weights are loaded."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..console import warn
from ..errors import UserError, first_few, user_input
from ..files.run_files import EXTRA_FILE
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base
from ..model.exports import sort_extra_weights, warn_if_outdated
from ..model.stacking import joint_header
from ..settings.checks import precision_conflicts, raise_conflicts
from ..settings.hardware import lacks_bf16
from ..settings.warnings import warn_if_file, warn_of_prompts
from ..toolbox import checkpointing, devices
from .cells import Cell, extras_beside
from .request import SampleRequest
from .sampler import sampling_flags

_INPUT_PROJECTION = "patch_embed.proj.weight"
# The base's pipeline can run a fine-tuned transformer only if their configs agree on these.
_KEYS_THAT_MUST_MATCH = (
    "in_channels",
    "out_channels",
    "patch_size_t",
    "use_rotary_positional_embeddings",
    "text_embed_dim",
)


# ---- The weights ----


def find_transformer(folder: Path, base: Base, has_control: bool) -> Path:
    """Find the fine-tuned transformer in a folder, and check that it suits the base model."""
    if (folder / "transformer").is_dir():
        folder = folder / "transformer"
    if not (folder / "config.json").is_file():
        raise UserError(
            f"--transformer: {folder} has no config.json; give a full fine-tune, or what export.py makes of one"
        )
    from diffusers import CogVideoXTransformer3DModel

    config = CogVideoXTransformer3DModel.load_config(folder)
    if has_control and config.get("in_channels") == 2 * base.vae["latent_channels"]:
        # The sampler can run a model that a control video has widened, so the check below lets that difference pass.
        config["in_channels"] = base.transformer["in_channels"]
    for key in _KEYS_THAT_MUST_MATCH:
        if config.get(key) != base.transformer[key]:
            raise UserError(
                f"--transformer: {folder} has another {key} than {base.kind}, so sample.py cannot run it. "
                "If it was trained with --controls, pass --control. "
                f"If a changed script trained it, sample with that: {sampling_flags('RUN')}, "
                "where RUN is the run's folder"
            )
    return folder


def check_sampled_weights(
    request: SampleRequest, base: Base, tuned: Path | None, cells: Sequence[Cell]
) -> dict[str, str]:
    """Refuse weights that sample.py cannot run, and return what their headers say about sampling."""
    adapters = []
    extras = extras_beside(tuned)
    for cell in cells:
        adapters += [path for path, _ in cell.stack.adapters]
        extras += cell.stack.extras
    adapters = list(dict.fromkeys(adapters))  # each once, in order
    extras = list(dict.fromkeys(extras))
    with user_input():
        first_shard = checkpointing.weight_files(tuned)[:1] if tuned else []
        header = joint_header([*adapters, *first_shard, *extras])

    if request.transformer:
        warn_if_outdated(request.transformer)
    if script := header.get("needs_script"):
        raise UserError(
            f"these weights need their training script, {script}, which has its own way to sample. "
            f"Give it {sampling_flags('RUN')}, where RUN is the run's folder"
        )
    _check_conditions(request, base, header)

    has_control = bool(request.control)
    widening_extras = [path for path in extras if _check_extra_weights(path, base, has_control)]
    if has_control and not (base.takes_control or widening_extras or _is_wider(tuned, base)):
        raise UserError(
            f"--control: {base.kind} takes none by itself, and these weights do not widen it. Give a control model "
            f"as the base, or the folder of a run with --controls, which holds {EXTRA_FILE}"
        )
    return header


def _check_conditions(request: SampleRequest, base: Base, header: Mapping[str, str]) -> None:
    """Check --image, --last_image and --control against the model and the weights' header."""
    if base.takes_image != bool(request.images) and not request.dry_run:
        verb = "needs" if base.takes_image else "takes no"
        raise UserError(f"{base.kind} {verb} --image")
    if request.last_image and not base.takes_image:
        raise UserError(f"{base.kind} takes no --last_image")
    if request.control and base.takes_image:
        raise UserError(f"{base.kind} takes an image, and no --control")
    needs_control = base.takes_control or header.get("needs") == "control video"
    if needs_control and not request.control:
        raise UserError("these weights follow a control video: name one with --control")
    if request.last_image and "last_frame" not in header:
        warn("these weights do not say that they were trained with --last_frame, so they may ignore --last_image")
    if header.get("last_frame") == "1.0" and not request.last_image:
        warn("these weights were always given a last frame in training: pass --last_image")


def _check_extra_weights(path: Path, base: Base, has_control: bool) -> bool:
    """Refuse extra weights that only their training script can run. Return whether they take a control video."""
    fitting, resized, foreign = sort_extra_weights(path, base)
    takes_control = has_control and resized == [_INPUT_PROJECTION]
    is_only_file = not has_lora_file(path.parent) and not (path.parent / "transformer").is_dir()
    nothing_applies = is_only_file and not fitting
    if not takes_control and (resized or nothing_applies):
        raise UserError(
            f"sample.py cannot apply {path}: only its training script has layers for {first_few(resized or foreign)}. "
            f"Sample with that script: {sampling_flags('RUN')}, where RUN is the run's folder"
        )
    if foreign:
        warn(f"sampling without {first_few(foreign)} in {path}: only the training script has those modules")
    return takes_control


def _is_wider(tuned: Path | None, base: Base) -> bool:
    """Return whether there is a fine-tuned transformer with more input channels than the base's."""
    if not tuned:
        return False
    config = json.loads((tuned / "config.json").read_text())
    return config["in_channels"] > base.transformer["in_channels"]


# ---- The prompts ----


def warn_of_mistaken_prompts(prompts: Sequence[str], has_prompt_file: bool) -> None:
    """Warn if the prompts look like a file's name, or like one text without its quotes."""
    warn_if_file("--prompt", prompts)
    are_single_words = all(len(prompt.split()) == 1 for prompt in prompts)
    if len(prompts) > 2 and are_single_words and not has_prompt_file:
        warn("each word after --prompt is a prompt of its own: if they are one text, put quotes around it")


def warn_of_trigger(header: Mapping[str, str], prompts: Sequence[str]) -> None:
    """Warn if no prompt has the trigger word that the weights were trained with."""
    missing = []
    for word in header.get("trigger", "").split():
        if not any(word in prompt for prompt in prompts):
            missing.append(word)
    if missing:
        warn(f"the prompt lacks {' '.join(missing)!r}, which began every caption in training")


# ---- The device, the flags and the output ----


def check_inputs(
    request: SampleRequest,
    base: Base,
    prompts: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    guidance_scale: float,
) -> None:
    """Check the device, the prompts' lengths and the output, and warn of flags that have no effect."""
    with user_input():
        devices.check_device(device, dtype)
    raise_conflicts(precision_conflicts(request.base_precision))
    if dtype == torch.bfloat16 and lacks_bf16():
        warn("this GPU only emulates bf16, slowly and in far more memory than planned: leave out --mixed_precision")
    warn_of_prompts(base, "the prompt", [*prompts, request.negative_prompt])

    if request.image_latent_scale and not base.takes_image:
        warn(f"--image_latent_scale: no effect on {base.kind}, which takes no image")
    if request.negative_prompt and guidance_scale <= 1:
        warn("--negative_prompt: no effect unless --guidance_scale is above 1")
    if request.lora_scales != (1,) and not (request.lora or request.compare):
        warn("--lora_scale: no effect without --lora")

    if request.writes_to_folder:
        _check_output_folder(request.output_folder)
    else:
        _check_output_file(request.output_path, inputs=[*request.images, request.last_image, request.control])


def _check_output_folder(folder: Path) -> None:
    if folder.is_file():
        raise UserError(f"--output would replace {folder}, which is a file where a folder is needed")
    _make_writable_folder(folder)


def _check_output_file(output: Path, inputs: Sequence[Path | None]) -> None:
    """Refuse to write the video over anything but an earlier sample."""
    if output.is_dir():
        raise UserError(f"--output {output} is a folder: name the mp4 file")
    is_mp4 = output.suffix.lower() == ".mp4"
    if output.exists():
        is_input = any(output.samefile(path) for path in inputs if path and path.exists())
        if is_input or not is_mp4:
            raise UserError(f"--output would replace {output}, which is an input or not an .mp4: name another file")
    if not is_mp4:
        warn(f"{output} will be an mp4 file, whatever its name")
    _make_writable_folder(output.parent)


def _make_writable_folder(folder: Path) -> None:
    """Make the folder and try a file in it, so that a lack of permission shows before the sampling."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
