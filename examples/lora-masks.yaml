# Learn a subject and not its background. clips/a.mp4 pairs with clips/masks/a.png or a.mp4. See docs/data.md.
#   python train_cogvideox_lora.py --config examples/lora-masks.yaml --data_root clips
extends: lora-fast.yaml
output_dir: runs/lora-masks

masks: masks
unmasked_weight: 0.1  # at 0, nothing holds the background in place
id_token: zxq

validation_prompt: zxq a person walks through a park
validation_steps: 500
