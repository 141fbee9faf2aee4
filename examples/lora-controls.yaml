# Teach 5b to follow a control video. clips/a.mp4 pairs with clips/depth/a.mp4, and so on. See docs/data.md.
#   python train_cogvideox_lora.py --config examples/lora-controls.yaml --data_root clips --validation_controls new.mp4
extends: lora-fast.yaml
output_dir: runs/lora-controls

controls: depth
random_flip: true  # the control is mirrored with its clip
caption_dropout_p: 0.1
max_train_steps: 5000

validation_prompt: a dancer on a beach at sunset
validation_steps: 1000
