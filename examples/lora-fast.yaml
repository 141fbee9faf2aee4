# The recommended settings for a LoRA. prepare.py prints them as a command, and the other LoRA examples extend them.
# docs/measurements.md compares them with a tuned AdamW. For a look, --frame_schedule auto saves some more time.
#   python train_cogvideox_lora.py --config examples/lora-fast.yaml --data_root clips --id_token zxq
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/lora-fast

rank: 64
target_modules: [to_q, to_k, to_v, to_out.0, ff.net.0.proj, ff.net.2]  # the feed-forward layers too
optimizer: muon
learning_rate: 6e-4  # Muon wants about three times AdamW's rate
lr_scheduler: polynomial
lr_power: 0.5  # it falls to zero late, so that the last steps still count

max_train_steps: 1500
checkpointing_steps: 250
eval_share: 0.1
resume_from_checkpoint: latest  # the same command starts the run and continues it
