"""Write the model card beside the exports."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path

import torch
import yaml

from ..console import warn
from ..errors import first_few
from ..files.run_files import CARD, EXTRA_FILE, move_aside
from ..files.text import has_stamp, is_as_stamped, stamped
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base, sample_shape
from ..model.exports import sort_extra_weights
from ..sampling.sampler import sampling_flags
from ..settings.values import parse_shape
from ..toolbox import checkpointing

SIGNATURE = "Trained with cogtune"
_LICENCE = "https://huggingface.co/zai-org/CogVideoX-5b/blob/main/LICENSE"
_COMMENT = "<!-- {} -->"


@dataclass(frozen=True)
class CardFacts:
    """What a model card states, apart from which files are in the folder."""

    folder: Path  # of the exports
    repository: str | None  # on the Hub, if the exports go there
    base: Base
    base_name: str  # a Hub name or a folder
    revision: str | None
    variant: str | None
    header: Mapping[str, str]  # of the exported files
    steps: int
    rank: int | None
    fps: float
    trigger: str | None
    has_ema: bool
    takes_last_frame: bool
    image_latent_scale: float
    prompt: str | None  # for the snippet
    sampling_options: Mapping[str, float]  # the pipeline's arguments that the training script has chosen


def write_model_card(card: CardFacts) -> None:
    """Write README.md for the exports in the output folder, unless a person has written or edited one there."""
    folder = card.folder
    path = folder / CARD
    old = path.read_text(encoding="utf-8", errors="replace") if path.exists() else None
    if old is not None and not is_as_stamped(old, _COMMENT):
        if has_stamp(old) or SIGNATURE not in old:
            return warn(f"{path} is not a model card of ours, or has been edited, so it is left as it is")
        move_aside(folder, [path])  # a card of ours without a stamp may have been edited
    text = model_card_text(card)
    with checkpointing.atomic_file(path) as partial:
        partial.write_text(stamped(text, _COMMENT), encoding="utf-8", errors="replace")


def model_card_text(card: CardFacts) -> str:
    """Write the card's text, which names no local path."""
    folder, source = card.folder, card.base_name
    front_matter = {
        "library_name": "diffusers",
        "pipeline_tag": "image-to-video" if card.base.takes_image else "text-to-video",
        "tags": ["cogvideox", "lora"] if has_lora_file(folder) else ["cogvideox"],
    }
    is_2b = not card.base.transformer["use_rotary_positional_embeddings"]
    front_matter["license"] = "apache-2.0" if is_2b else "other"
    if not is_2b:
        front_matter |= {"license_name": "cogvideox", "license_link": _LICENCE}
    if not Path(source).expanduser().is_dir():
        front_matter["base_model"] = source
    title = (card.repository or folder.resolve().name).rpartition("/")[2]
    parts = [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {_plain(title)}",
        _description(card),
        "## Usage",
    ]
    parts += _usage(card)
    terms = "Apache 2.0" if is_2b else f"the [CogVideoX License]({_LICENCE}), which limits commercial use"
    parts += ["## License", f"{card.base.kind} is under {terms}. Its terms apply to weights that are trained from it."]
    return "\n\n".join(parts) + "\n\n"


def _description(card: CardFacts) -> str:
    folder, what = card.folder, "Trained weights for"
    if has_lora_file(folder):
        what = f"A rank-{card.rank} LoRA for" if card.rank else "A LoRA for"
    elif (folder / "transformer").is_dir():
        what = "A full fine-tune of"
    facts = [
        f"{what} {card.base.kind}. {SIGNATURE} for {card.steps} steps at {card.header['shape']}, {card.fps:g} fps."
    ]
    if card.trigger:
        facts.append(f"Begin prompts with {_code(card.trigger)}.")
    if "needs" in card.header:
        facts.append("It follows a control video, which `sample.py` takes as `--control`.")
    if card.takes_last_frame:
        facts.append("It can end on a given frame, which `sample.py` takes as `--last_image`.")
    if has_lora_file(folder):
        facts.append("Load it at strength 1: alpha is folded into the weights.")
    if (folder / EXTRA_FILE).is_file():
        facts.append(f"`{EXTRA_FILE}` holds the other weights that were trained, by parameter name.")
    if card.has_ema:
        facts.append("`ema/` holds the same files for the averaged weights.")
    return " ".join(facts)


def _usage(card: CardFacts) -> list[str]:
    """Write the card's usage section: a snippet for stock diffusers, or why that cannot run these weights."""
    folder = card.folder
    if script := card.header.get("needs_script"):
        return [
            f"The stock diffusers pipeline cannot run these weights. They need their training script, {_code(script)}, "
            f"which has its own way to sample. Give it {_code(sampling_flags('OUTPUT_DIR'))}, "
            "and for new clips or paired files, `--data_root` and the flags that name them."
        ]
    extra = folder / EXTRA_FILE
    fitting, resized, foreign = sort_extra_weights(extra, card.base) if extra.is_file() else ([], [], [])
    is_whole = (folder / "transformer").is_dir()
    if is_whole:
        config = json.loads((folder / "transformer/config.json").read_text(encoding="utf-8"))
        resized += [key for key in ("in_channels", "out_channels") if config[key] != card.base.transformer[key]]
    if "needs" in card.header:
        if card.base.transformer["patch_size_t"]:
            weights = "--transformer" if is_whole else "--lora"
            flags = f"--pretrained_model_name_or_path MODEL {weights} OUTPUT_DIR --control VIDEO --prompt TEXT"
            return [f"The stock control pipeline cannot pad frames as 1.5 needs. Use cogtune's `sample.py {flags}`."]
        resized = [name for name in resized if name not in ("patch_embed.proj.weight", "in_channels")]
    if resized or not (fitting or is_whole or has_lora_file(folder)):
        return [
            "The stock diffusers pipeline cannot run these weights. They need the model that their training script "
            f"builds, because of {_code(first_few(resized or foreign))}. To sample, give that script "
            f"{_code(sampling_flags('OUTPUT_DIR'))}."
        ]
    lines = [*_loading(card, bool(fitting)), *_sampling(card)]
    fence = "`" * max(3, _longest_backticks("".join(lines)) + 1)
    parts = ["\n".join([f"{fence}python", *lines, fence])]
    if foreign:
        parts.append(f"This cannot apply {_code(first_few(foreign))}: only the training script has those modules.")
    return parts


def _loading(card: CardFacts, has_extra: bool) -> list[str]:
    """Write the snippet's lines that load the pipeline and the weights."""
    folder = card.folder.resolve()
    location = repr(card.repository) if card.repository else "weights"
    pipeline = "CogVideoXImageToVideoPipeline" if card.base.takes_image else "CogVideoXPipeline"
    has_control = "needs" in card.header
    if has_control:
        pipeline = "CogVideoXFunControlPipeline"
    base_folder = Path(card.base_name).expanduser()
    hides_source = card.repository and base_folder.is_dir()
    local_folders = {} if card.repository else {"weights": folder}
    source = repr(card.base_name)
    if base_folder.is_dir() and not card.repository:
        source = "base"
        local_folders["base"] = base_folder
    source += "".join(f", {name}={value!r}" for name in ("revision", "variant") if (value := getattr(card, name)))
    if hides_source:
        source = repr(f"path/to/{card.base.kind}" if card.base.takes_control else f"zai-org/{card.base.kind}")
    is_whole = (folder / "transformer").is_dir()
    classes = f"{pipeline}, CogVideoXTransformer3DModel" if is_whole else pipeline
    helpers = "export_to_video, load_image" if card.base.takes_image else "export_to_video"
    if has_control:
        classes, helpers = f"CogVideoXDDIMScheduler, {classes}", "export_to_video, load_video"
    lines = ["import torch", f"from diffusers import {classes}"]
    lines.append(f"from diffusers.utils import {helpers}  # needs imageio[ffmpeg]")
    if has_extra:
        lines += ["from huggingface_hub import hf_hub_download"] if card.repository else []
        lines.append("from safetensors.torch import load_file")
    if local_folders:
        lines += ["from huggingface_hub import cached_assets_path", ""]
        lines.append("# The machine that trained it has noted these folders. On any other, write their paths here.")
    for name, path in local_folders.items():
        lines.append(
            f"{name} = (cached_assets_path('cogtune') / {checkpointing.remember_folder(path)!r}).read_text('utf-8')"
        )
    lines += ["", f"dtype = {card.base.native_dtype} if torch.cuda.is_available() else torch.float32"]
    if card.base.native_dtype == torch.bfloat16:
        lines.append("if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):")
        lines.append("    dtype = torch.float16")
    if is_whole:
        lines.append(
            f"model = CogVideoXTransformer3DModel.from_pretrained({location}, "
            "subfolder='transformer', torch_dtype=dtype)"
        )
        source += ", transformer=model"
    if hides_source:
        lines.append(
            "# It was trained on a local folder with this architecture. If that held other weights, name those."
        )
    lines.append(f"pipe = {pipeline}.from_pretrained({source}, torch_dtype=dtype)")
    if has_control:
        lines.append("pipe.scheduler = CogVideoXDDIMScheduler.from_config(pipe.scheduler.config)  # it fails with DPM")
    if has_control and not (is_whole or card.base.takes_control):
        lines += [
            "layer = pipe.transformer.patch_embed.proj  # make room for the control video's channels",
            "layer.weight = torch.nn.Parameter(layer.weight.repeat(1, 2, 1, 1))",
            f"pipe.transformer.register_to_config(in_channels={2 * card.base.transformer['in_channels']})",
        ]
    if has_extra:
        file = (
            f"hf_hub_download({card.repository!r}, {EXTRA_FILE!r})" if card.repository else f"weights + '/{EXTRA_FILE}'"
        )
        lines.append(f"pipe.transformer.load_state_dict(load_file({file}), strict=False)")
    if has_lora_file(folder):
        lines.append(f"pipe.load_lora_weights({location}, weight_name={checkpointing.LORA_FILES['diffusers']!r})")
    return [*lines, "if torch.cuda.is_available():", "    pipe.enable_model_cpu_offload()", "pipe.vae.enable_tiling()"]


def _sampling(card: CardFacts) -> list[str]:
    """Write the snippet's lines that make a video."""
    frames, height, width = sample_shape(card.base, parse_shape(card.header["shape"]))
    prompt = card.prompt or "your prompt"
    if card.trigger and card.trigger not in prompt:
        prompt = f"{card.trigger} {prompt}"
    config, lines = card.base.transformer, []
    if config["patch_size_t"] and (height > 8 * config["sample_height"] or width > 8 * config["sample_width"]):
        side = max(height, width) // 8
        lines.append(f"pipe.transformer.register_to_config(sample_height={side}, sample_width={side})  # room for it")
    if card.base.takes_image and card.image_latent_scale != card.base.stock_image_scale:
        lines += [
            "prepare = pipe.prepare_latents  # trained with another scale on the encoded image than the pipeline's",
            "pipe.prepare_latents = lambda *a, **k: [x * s for x, s in zip(prepare(*a, **k), "
            f"(1, {card.image_latent_scale / card.base.stock_image_scale!r}))]",
        ]
    if card.takes_last_frame:
        lines += [
            "prepare_first = pipe.prepare_latents",
            "def prepare_both(image, *rest):  # the last frame is encoded like the first, and takes the last slot",
            "    latents, condition = prepare_first(image, *rest)",
            f"    last = pipe.video_processor.preprocess(load_image('last.png'), {height}, {width}).to(image)",
            "    condition[:, -1] = prepare_first(last, *rest)[1][:, 0]",
            "    return latents, condition",
            "pipe.prepare_latents = prepare_both",
        ]
    given = f"num_frames={frames}"
    if card.base.takes_image:
        given = f"image=load_image('image.png'), {given}"
    if "needs" in card.header:
        lines.append(f"control = load_video('control.mp4')[:{frames}]  # at {card.fps:g} fps")
        given = "control_video=control"
    if config["max_text_seq_length"] != 226:  # the pipelines' default, whatever the model's is
        given += f", max_sequence_length={config['max_text_seq_length']}"
    given += "".join(f", {name}={value!r}" for name, value in card.sampling_options.items())
    lines.append(f"video = pipe(prompt={prompt!r}, {given}, height={height}, width={width}).frames[0]")
    return [*lines, f"export_to_video(video, 'output.mp4', fps={card.fps:g})"]


def _plain(text: str) -> str:
    """Escape a user's text, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]#|~])", r"\\\1", escape(" ".join(text.split()), quote=False))


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (_longest_backticks(text) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
