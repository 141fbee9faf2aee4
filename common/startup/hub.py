"""The upload to the Hugging Face Hub."""

from argparse import Namespace
from pathlib import Path

from ..formats.lora_files import LORA_FILES
from ..model.exports import EXTRA_FILE
from ..system.console import say
from ..system.errors import RunError, UserError
from .model_card import SIGNATURE

_UPLOADED = ["README.md", EXTRA_FILE, *LORA_FILES.values(), "peft/*", "transformer/*", "ema/*", "samples/*.mp4"]


def create_repository(args: Namespace) -> str:
    """Called before training, so that a missing login costs nothing. Returns the repository's full name."""
    from huggingface_hub import HfApi

    name = args.hub_model_id or Path(args.output_dir).resolve().name
    try:
        return HfApi(token=args.hub_token).create_repo(name, exist_ok=True).repo_id
    except Exception as error:  # the client has a class for each HTTP and network failure
        raise UserError(
            f"--push_to_hub cannot create {name} ({_reason(args, error)}): log in with `hf auth login`, "
            "or pass a --hub_token that may write"
        ) from None


def push_results(args: Namespace, repository: str) -> None:
    """Upload the card, the exports and the samples: no checkpoints, logs or configs."""
    from huggingface_hub import HfApi

    try:
        HfApi(token=args.hub_token).upload_folder(
            repo_id=repository, folder_path=args.output_dir, allow_patterns=_UPLOADED, commit_message=SIGNATURE
        )
    except Exception as error:
        raise RunError(
            f"the upload to {repository} failed ({_reason(args, error)}). The results are whole in "
            f"{args.output_dir}: run again with --resume_from_checkpoint latest to retry it"
        ) from None
    say(f"uploaded to {repository}")


def _reason(args: Namespace, error: Exception) -> str:
    text = str(error).replace(args.hub_token, "...") if args.hub_token else str(error)
    return text.strip().partition("\n")[0] or type(error).__name__
