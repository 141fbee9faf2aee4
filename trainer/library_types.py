"""Short names for the libraries' classes, for annotations.

Importing diffusers takes seconds and prints notices, so only a type checker sees the real classes.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from diffusers import AutoencoderKLCogVideoX as VAE
    from diffusers import CogVideoXTransformer3DModel as Transformer
    from diffusers import DiffusionPipeline as Pipeline
    from diffusers import SchedulerMixin as Scheduler
    from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock as TransformerBlock
    from peft.tuners.lora import Linear as LoraLayer
    from transformers import T5EncoderModel as TextEncoder
    from transformers import T5Tokenizer as Tokenizer
else:
    from torch.nn import Module

    VAE = Transformer = TransformerBlock = LoraLayer = TextEncoder = Module
    Pipeline = Scheduler = Tokenizer = object

__all__ = ["VAE", "LoraLayer", "Pipeline", "Scheduler", "TextEncoder", "Tokenizer", "Transformer", "TransformerBlock"]
