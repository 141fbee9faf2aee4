"""Upload the exports, the samples and a model card to the Hugging Face Hub."""

from argparse import Namespace
from collections.abc import Collection, Iterable
from pathlib import Path

from ..console import say
from ..errors import RunError, UserError, first_line
from ..files.run_files import CARD, EXTRA_FILE
from ..reports.model_card import SIGNATURE, CardFacts, model_card_text
from ..toolbox import checkpointing


def create_repository(args: Namespace) -> str:
    """Create the Hub repository, check that the token may write there, and return its full name.

    Call this before training, so that a missing login costs nothing.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    name = args.hub_model_id or Path(args.output_dir).resolve().name
    hub = HfApi(token=args.hub_token)
    try:
        repository = hub.create_repo(name, private=args.hub_private, exist_ok=True).repo_id
        # This is an upload's first request, which needs write access. Of so small a file, nothing is stored yet.
        hub.preupload_lfs_files(repository, [CommitOperationAdd(CARD, SIGNATURE.encode())])
        is_public = hub.repo_info(repository).private is False
    except Exception as error:  # the client has a class for each HTTP and network failure
        reason = _without_token(error, args.hub_token)
        raise UserError(
            f"--push_to_hub cannot create or write to {name} ({reason}): log in with `hf auth login`, "
            "or pass a --hub_token that may write"
        ) from None
    if is_public and args.hub_private:
        raise UserError(f"{repository} exists and is public: pass --no-hub_private to upload there, or another name")
    return repository


def push_results(args: Namespace, repository: str, card: CardFacts, samples: Iterable[Path]) -> None:
    """Upload a model card, the run's exports and its samples, and nothing else that lies in its folder."""
    from huggingface_hub import CommitOperationAdd, HfApi

    folder = Path(args.output_dir)
    files = [*_exported_files(folder, args.lora_formats), *samples]
    if args.use_ema:
        files += _exported_files(folder / "ema", args.lora_formats)
    card_bytes = model_card_text(card).encode(errors="replace")
    try:
        additions = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in files]
        additions.append(CommitOperationAdd(CARD, card_bytes))
        HfApi(token=args.hub_token).create_commit(repository, additions, commit_message=SIGNATURE)
    except Exception as error:
        reason = _without_token(error, args.hub_token)
        raise RunError(
            f"the upload to {repository} failed ({reason}). The results are whole in "
            f"{args.output_dir}: run again with --resume_from_checkpoint latest to retry it"
        ) from None
    say(f"uploaded to {repository}")


def _exported_files(folder: Path, formats: Collection[str]) -> list[Path]:
    """List the files of the export in a folder."""
    names = [EXTRA_FILE]
    names += [checkpointing.LORA_FILES[name] for name in formats]
    if "peft" in formats:
        names.append("peft/adapter_config.json")
    if (folder / "transformer").is_dir():
        names += ["transformer/config.json", "transformer/diffusion_pytorch_model.safetensors.index.json"]
        names += [f"transformer/{path.name}" for path in checkpointing.weight_files(folder / "transformer")]
    return [folder / name for name in names if (folder / name).is_file()]


def _without_token(error: Exception, token: str | None) -> str:
    """Return the first line of an error's message, with the token hidden."""
    message = first_line(error)
    return message.replace(token, "...") if token else message
