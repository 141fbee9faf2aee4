# The recommended settings for a LoRA. prepare.py prints them as a command, and the other LoRA examples extend them.
# They won `make quality`: see docs/measurements.md.
#   python train_cogvideox_lora.py --config examples/lora-fast.yaml --data_root clips --id_token zxq
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/lora-fast

rank: 64
target_modules: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2]  # the feed-forward layers too
learning_rate: 2e-4  # twice what you would use as a constant rate
lr_scheduler: linear
max_grad_norm: 0.01  # so low that most gradients get one length, and no clip or noise level outweighs the others
adam_beta1: 0.5
# 7 of the 13 latent frames, for the first 70% of the steps. For 1.5 use 6:0.7, and for 2b and 5b-I2V, none.
frame_schedule: ["7:0.7"]

max_train_steps: 1500  # 0.47 of the work of 2000 steps with the defaults, by count
checkpointing_steps: 250
eval_share: 0.1
resume_from_checkpoint: latest  # the same command starts the run and continues it
