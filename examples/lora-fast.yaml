# The settings that won `make quality`: a small model's adapter got as good from under half the work.
# See docs/measurements.md. It suits 5b. For 1.5 use 6:0.7 below, and for 2b and 5b-I2V, none.
#   python train_cogvideox_lora.py --config examples/lora-fast.yaml --data_root clips
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/lora-fast
resume_from_checkpoint: latest

rank: 64
target_modules: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2]  # the feed-forward layers too
max_train_steps: 1500  # 0.47 of the work of 2000 steps with the defaults, by count
frame_schedule: ["7:0.7"]  # 7 of the 13 latent frames, for the first 70% of the steps

learning_rate: 2e-4  # twice what you would use as a constant rate
lr_scheduler: linear
lr_warmup_steps: 100
max_grad_norm: 0.01  # so low that most gradients get one length, and no clip or noise level outweighs the others
adam_beta1: 0.5

checkpointing_steps: 250
eval_steps: 100
validation_prompt: a cat walks along a garden wall
validation_steps: 500
