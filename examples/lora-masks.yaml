# Learn a subject and not its background. clips/a.mp4 pairs with clips/masks/a.png or a.mp4. See docs/pairs.md.
#   python train_cogvideox_lora.py --config examples/lora-masks.yaml --data_root clips
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/lora-masks
resume_from_checkpoint: latest

masks: masks
unmasked_weight: 0.1  # at 0, nothing holds the background in place
id_token: zxq
rank: 64
max_train_steps: 1500

checkpointing_steps: 250
eval_steps: 250
validation_prompt: zxq a person walks through a park
validation_steps: 500
