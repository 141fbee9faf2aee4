"""Collect what a run's model card states."""

from ..reports.model_card import CardFacts
from ..settings.derived import DISTILLED_FLAGS, validation_prompts
from .run import Run


def card_facts(run: Run) -> CardFacts:
    """Return the facts for both of a run's model cards: the one in its folder, and the one on the Hub."""
    args = run.args
    header = run.record.export_notes
    prompts = validation_prompts(args)
    return CardFacts(
        folder=run.folder,
        repository=run.hub_repository,
        base=run.base,
        base_name=args.pretrained_model_name_or_path,
        revision=args.revision,
        variant=args.variant,
        header=header,
        steps=run.steps.stop,
        rank=args.rank,
        fps=args.fps,
        trigger=args.id_token,
        has_ema=args.use_ema,
        takes_last_frame=bool(args.last_frame),
        image_latent_scale=args.image_latent_scale,
        prompt=prompts[0] if prompts else None,
        sampling_options={name: getattr(args, name) for name in DISTILLED_FLAGS if name in header},
    )
