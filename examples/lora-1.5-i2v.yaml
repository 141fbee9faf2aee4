# An image-to-video LoRA for CogVideoX 1.5. Each clip's first frame is its condition.
#   python train_cogvideox_lora.py --config examples/lora-1.5-i2v.yaml --data_root clips --validation_images first.png
extends: lora-fast.yaml
pretrained_model_name_or_path: zai-org/CogVideoX1.5-5B-I2V
output_dir: runs/lora-1.5-i2v

# The native shape is 81x768x1360 at 16 fps. 49 frames have 64% of its tokens, by count.
max_num_frames: 49
noised_image_dropout: 0.05  # share of samples trained without their image
lora_formats: [diffusers, comfyui]
# ComfyUI's factor on the encoded image; diffusers' is 1 / 0.7. sample.py and the model card follow the one trained with.
image_latent_scale: 0.7

validation_prompt: the camera slowly circles the subject
validation_steps: 500
