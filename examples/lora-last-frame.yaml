# Teach 5b-I2V to end on a given picture. Each clip lends its own first and last frame. See docs/effects.md.
#   python train_cogvideox_lora.py --config examples/lora-last-frame.yaml --data_root clips \
#       --validation_images first.png --validation_last_images last.png
extends: lora-fast.yaml
pretrained_model_name_or_path: zai-org/CogVideoX-5b-I2V
output_dir: runs/lora-last-frame

last_frame: 0.8  # the other samples keep it working from a first frame alone
max_train_steps: 3000

validation_prompt: the flower slowly opens
validation_steps: 500
