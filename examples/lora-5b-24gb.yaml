# A LoRA for CogVideoX-5b on one 24 GB GPU.
#   python train_cogvideox_lora.py --config examples/lora-5b-24gb.yaml --data_root clips
extends: lora-fast.yaml
output_dir: runs/lora-5b

caption_dropout_p: 0.05  # keeps the empty prompt, which guidance uses, in training

memory_budget: 22.5  # GiB; leave it out to use whatever is free
checkpoints_total_limit: 3

validation_prompt: a cat walks along a garden wall  # join several with :::
validation_steps: 500
