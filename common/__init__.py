"""What the scripts share, one file per concern.

diffusers, transformers and peft are imported inside the functions that use them. They take seconds to import and
print while they do, and a mistyped flag should not wait for that.
"""
