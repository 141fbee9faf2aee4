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
from ..errors import first_few, plural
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
_COMMENT = "<!-- {} -->"  # the form of the stamp, by which an edit shows
_PIPELINE_TEXT_TOKENS = 226  # the pipelines' default, whatever the model's is


@dataclass(frozen=True)
class CardFacts:
    """What a model card states."""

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

    @property
    def has_adapter(self) -> bool:
        return has_lora_file(self.folder)

    @property
    def is_full_fine_tune(self) -> bool:
        return (self.folder / "transformer").is_dir()

    @property
    def needs_control(self) -> bool:
        return "needs" in self.header

    @property
    def base_folder(self) -> Path | None:
        """The base model's folder, or None if the model is from the Hub."""
        path = Path(self.base_name).expanduser()
        return path if path.is_dir() else None


def write_model_card(card: CardFacts) -> None:
    """Write README.md for the exports in the output folder, unless a person has written or edited one there."""
    path = card.folder / CARD
    if path.exists():
        existing = path.read_text(encoding="utf-8", errors="replace")
        if SIGNATURE in existing and not has_stamp(existing):
            move_aside(card.folder, [path])  # a card without a stamp does not show whether it was edited
        elif not is_as_stamped(existing, _COMMENT):
            warn(f"{path} is not a model card of ours, or has been edited, so it is left as it is")
            return
    text = model_card_text(card)
    with checkpointing.atomic_file(path) as unfinished:
        unfinished.write_text(stamped(text, _COMMENT), encoding="utf-8", errors="replace")


def model_card_text(card: CardFacts) -> str:
    """Return the card's Markdown, which names no local path."""
    name = card.repository or card.folder.resolve().name
    title = name.rpartition("/")[2]  # without the repository's owner
    terms = "Apache 2.0" if _is_2b(card.base) else f"the [CogVideoX License]({_LICENCE}), which limits commercial use"
    paragraphs = [
        f"---\n{yaml.safe_dump(_front_matter(card))}---",
        f"# {_plain(title)}",
        _description(card),
        "## Usage",
        *_usage(card),
        "## License",
        f"{card.base.kind} is under {terms}. Its terms apply to weights that are trained from it.",
    ]
    return "\n\n".join(paragraphs) + "\n\n"


# ---- The sections ----


def _front_matter(card: CardFacts) -> dict[str, str | list[str]]:
    """Return the fields by which the Hub files a model."""
    fields: dict[str, str | list[str]] = {
        "library_name": "diffusers",
        "pipeline_tag": "image-to-video" if card.base.takes_image else "text-to-video",
        "tags": ["cogvideox", "lora"] if card.has_adapter else ["cogvideox"],
    }
    if _is_2b(card.base):
        fields["license"] = "apache-2.0"
    else:
        fields |= {"license": "other", "license_name": "cogvideox", "license_link": _LICENCE}
    if not card.base_folder:
        fields["base_model"] = card.base_name
    return fields


def _is_2b(base: Base) -> bool:
    return not base.transformer["use_rotary_positional_embeddings"]


def _description(card: CardFacts) -> str:
    """Return the paragraph that says what the weights are, and what their user must know."""
    if card.has_adapter:
        opening = f"This is a rank-{card.rank} LoRA adapter for" if card.rank else "This is a LoRA adapter for"
    elif card.is_full_fine_tune:
        opening = "This is a full fine-tune of"
    else:
        opening = "This is a set of trained weights for"
    frames, height, width = parse_shape(card.header["shape"])
    footage = f"clips of {frames} frames at {card.fps:g} fps," if frames > 1 else "stills,"
    sentences = [
        f"{opening} {card.base.kind}.",
        f"{SIGNATURE} for {plural(card.steps, 'step')}, it has learned from {footage} {width} pixels wide and "
        f"{height} high.",
    ]
    if card.trigger:
        sentences.append(f"Begin prompts with {_code(card.trigger)}.")
    if card.needs_control:
        sentences.append("It follows a control video, which `sample.py` takes as `--control`.")
    if card.takes_last_frame:
        sentences.append("It can end on a given frame, which `sample.py` takes as `--last_image`.")
    if card.has_adapter:
        sentences.append("Load it at strength 1, since its alpha is folded into the weights.")
    if (card.folder / EXTRA_FILE).is_file():
        sentences.append(f"`{EXTRA_FILE}` holds the other weights that were trained, by parameter name.")
    if card.has_ema:
        sentences.append("`ema/` holds the same files for the averaged weights.")
    return " ".join(sentences)


def _usage(card: CardFacts) -> list[str]:
    """Return the usage section's paragraphs: a snippet for stock diffusers, or why diffusers cannot run the weights."""
    if script := card.header.get("needs_script"):
        return [
            f"The stock diffusers pipeline cannot run these weights. They need their training script, {_code(script)}, "
            f"which has its own way to sample. Give it {_code(sampling_flags('OUTPUT_DIR'))}, "
            "and for new clips or paired files, `--data_root` and the flags that name them."
        ]
    fitting, resized, foreign = _compare_with_stock(card)
    if card.needs_control and card.base.transformer["patch_size_t"]:
        weights_flag = "--transformer" if card.is_full_fine_tune else "--lora"
        flags = f"--pretrained_model_name_or_path MODEL {weights_flag} OUTPUT_DIR --control VIDEO --prompt TEXT"
        return [f"The stock control pipeline cannot pad CogVideoX1.5's frames. Use cogtune's `sample.py {flags}`."]
    if card.needs_control:  # the snippet can load a wider input layer
        resized = [name for name in resized if name not in ("patch_embed.proj.weight", "in_channels")]

    has_loadable_weights = bool(fitting) or card.is_full_fine_tune or card.has_adapter
    if resized or not has_loadable_weights:
        return [
            "The stock diffusers pipeline cannot run these weights. They need the model that their training script "
            f"builds, because of {_code(first_few(resized or foreign))}. To sample, give that script "
            f"{_code(sampling_flags('OUTPUT_DIR'))}."
        ]
    paragraphs = [_snippet(card, loads_extra=bool(fitting))]
    if foreign:
        names = _code(first_few(foreign))
        paragraphs.append(f"This code cannot apply {names}, for which only the training script has a place.")
    return paragraphs


def _compare_with_stock(card: CardFacts) -> tuple[list[str], list[str], list[str]]:
    """Sort the extra weights as `sort_extra_weights` does. Changed channels of a full fine-tune count as resized."""
    fitting: list[str] = []
    resized: list[str] = []
    foreign: list[str] = []
    if (card.folder / EXTRA_FILE).is_file():
        fitting, resized, foreign = sort_extra_weights(card.folder / EXTRA_FILE, card.base)
    if card.is_full_fine_tune:
        config = json.loads((card.folder / "transformer/config.json").read_text(encoding="utf-8"))
        resized += [key for key in ("in_channels", "out_channels") if config[key] != card.base.transformer[key]]
    return fitting, resized, foreign


# ---- The snippet. Each function but the first returns some of its lines ----


def _snippet(card: CardFacts, loads_extra: bool) -> str:
    """Return a code block that loads the weights into stock diffusers and makes a video."""
    lines = [
        *_imports(card, loads_extra),
        *_find_local_folders(card),
        "",
        *_choose_dtype(card.base),
        *_load_pipeline(card),
        *_load_weights(card, loads_extra),
        "if torch.cuda.is_available():",
        "    pipe.enable_model_cpu_offload()",
        "pipe.vae.enable_tiling()",
        *_make_video(card),
    ]
    fence = "`" * max(3, _longest_backticks("".join(lines)) + 1)
    return "\n".join([f"{fence}python", *lines, fence])


def _imports(card: CardFacts, loads_extra: bool) -> list[str]:
    classes = _pipeline_class(card)
    if card.is_full_fine_tune:
        classes += ", CogVideoXTransformer3DModel"
    helpers = "export_to_video"
    if card.needs_control:
        classes = f"CogVideoXDDIMScheduler, {classes}"
        helpers += ", load_video"
    elif card.base.takes_image:
        helpers += ", load_image"
    lines = [
        "import torch",
        f"from diffusers import {classes}",
        f"from diffusers.utils import {helpers}  # needs imageio[ffmpeg]",
    ]
    if loads_extra and card.repository:
        lines.append("from huggingface_hub import hf_hub_download")
    if loads_extra:
        lines.append("from safetensors.torch import load_file")
    return lines


def _pipeline_class(card: CardFacts) -> str:
    if card.needs_control:
        return "CogVideoXFunControlPipeline"
    return "CogVideoXImageToVideoPipeline" if card.base.takes_image else "CogVideoXPipeline"


def _find_local_folders(card: CardFacts) -> list[str]:
    """Set `weights`, and `base` if it is a folder, by keys that only this machine can turn into paths."""
    if card.repository:
        return []
    folders = {"weights": card.folder.resolve()}
    if card.base_folder:
        folders["base"] = card.base_folder
    lines = [
        "from huggingface_hub import cached_assets_path",
        "",
        "# The machine that trained it has noted these folders. On any other, write their paths here.",
    ]
    for variable, path in folders.items():
        key = checkpointing.remember_folder(path)
        lines.append(f"{variable} = (cached_assets_path('cogtune') / {key!r}).read_text('utf-8')")
    return lines


def _choose_dtype(base: Base) -> list[str]:
    lines = [f"dtype = {base.native_dtype} if torch.cuda.is_available() else torch.float32"]
    if base.native_dtype == torch.bfloat16:
        lines.append("if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):")
        lines.append("    dtype = torch.float16")
    return lines


def _load_pipeline(card: CardFacts) -> list[str]:
    lines = []
    arguments = _base_arguments(card)
    if card.is_full_fine_tune:
        lines.append(
            f"model = CogVideoXTransformer3DModel.from_pretrained({_weights_argument(card)}, "
            "subfolder='transformer', torch_dtype=dtype)"
        )
        arguments += ", transformer=model"
    if card.repository and card.base_folder:
        lines.append(
            "# It was trained on a local folder with this architecture. If that held other weights, name those."
        )
    lines.append(f"pipe = {_pipeline_class(card)}.from_pretrained({arguments}, torch_dtype=dtype)")
    if card.needs_control:
        lines.append("pipe.scheduler = CogVideoXDDIMScheduler.from_config(pipe.scheduler.config)  # it fails with DPM")
    return lines


def _base_arguments(card: CardFacts) -> str:
    """Return the arguments of `from_pretrained` that name the base model."""
    if card.repository and card.base_folder:  # a reader on the Hub has no such folder
        owner = "path/to" if card.base.takes_control else "zai-org"
        return repr(f"{owner}/{card.base.kind}")
    arguments = "base" if card.base_folder else repr(card.base_name)
    if card.revision:
        arguments += f", revision={card.revision!r}"
    if card.variant:
        arguments += f", variant={card.variant!r}"
    return arguments


def _weights_argument(card: CardFacts) -> str:
    """Return the expression that says where the exports are."""
    return repr(card.repository) if card.repository else "weights"


def _load_weights(card: CardFacts, loads_extra: bool) -> list[str]:
    lines = []
    if card.needs_control and not (card.is_full_fine_tune or card.base.takes_control):
        lines += [
            "layer = pipe.transformer.patch_embed.proj  # make room for the control video's channels",
            "layer.weight = torch.nn.Parameter(layer.weight.repeat(1, 2, 1, 1))",
            f"pipe.transformer.register_to_config(in_channels={2 * card.base.transformer['in_channels']})",
        ]
    if loads_extra:
        file = f"weights + '/{EXTRA_FILE}'"
        if card.repository:
            file = f"hf_hub_download({card.repository!r}, {EXTRA_FILE!r})"
        lines.append(f"pipe.transformer.load_state_dict(load_file({file}), strict=False)")
    if card.has_adapter:
        weight_name = checkpointing.LORA_FILES["diffusers"]
        lines.append(f"pipe.load_lora_weights({_weights_argument(card)}, weight_name={weight_name!r})")
    return lines


def _make_video(card: CardFacts) -> list[str]:
    frames, height, width = sample_shape(card.base, parse_shape(card.header["shape"]))
    lines = _patch_pipeline(card, height, width)
    prompt = card.prompt or "your prompt"
    if card.trigger and card.trigger not in prompt:
        prompt = f"{card.trigger} {prompt}"

    arguments = [f"prompt={prompt!r}"]
    if card.needs_control:
        lines.append(f"control = load_video('control.mp4')[:{frames}]  # at {card.fps:g} fps")
        arguments.append("control_video=control")
    else:
        if card.base.takes_image:
            arguments.append("image=load_image('image.png')")
        arguments.append(f"num_frames={frames}")
    text_tokens = card.base.transformer["max_text_seq_length"]
    if text_tokens != _PIPELINE_TEXT_TOKENS:
        arguments.append(f"max_sequence_length={text_tokens}")
    arguments += [f"{name}={value!r}" for name, value in card.sampling_options.items()]
    arguments += [f"height={height}", f"width={width}"]

    lines.append(f"video = pipe({', '.join(arguments)}).frames[0]")
    lines.append(f"export_to_video(video, 'output.mp4', fps={card.fps:g})")
    return lines


def _patch_pipeline(card: CardFacts, height: int, width: int) -> list[str]:
    """Give the stock pipeline what training had: room for a large frame, another image scale, a last frame."""
    base = card.base
    config = base.transformer
    lines = []
    if config["patch_size_t"] and (height > 8 * config["sample_height"] or width > 8 * config["sample_width"]):
        side = max(height, width) // 8  # in latent pixels
        lines.append(f"pipe.transformer.register_to_config(sample_height={side}, sample_width={side})  # room for it")
    if base.takes_image and card.image_latent_scale != base.stock_image_scale:
        factor = card.image_latent_scale / base.stock_image_scale
        lines += [
            "prepare = pipe.prepare_latents  # trained with another scale on the encoded image than the pipeline's",
            f"pipe.prepare_latents = lambda *a, **k: [x * s for x, s in zip(prepare(*a, **k), (1, {factor!r}))]",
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
    return lines


# ---- Markdown ----


def _plain(text: str) -> str:
    """Escape a user's text, so that Markdown shows it as it is, on one line."""
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]#|~])", r"\\\1", escape(one_line, quote=False))


def _code(text: str) -> str:
    """Return a user's text as inline code, even if it has backticks."""
    one_line = " ".join(text.split())
    if "`" not in one_line:
        return f"`{one_line}`"
    fence = "`" * (_longest_backticks(one_line) + 1)
    return f"{fence} {one_line} {fence}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
