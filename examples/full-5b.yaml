# All weights of CogVideoX-5b, on 8 GPUs.
#   TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 torchrun --nproc_per_node 8 \
#       train_full_fsdp.py --config examples/full-5b.yaml --data_root clips
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/full-5b
resume_from_checkpoint: latest

gradient_accumulation_steps: 2  # a global batch of 16 on 8 ranks
learning_rate: 1e-5
lr_scheduler: cosine
lr_warmup_steps: 200
max_train_steps: 5000
caption_dropout_p: 0.1
use_ema: true
enable_tiling: false  # whole frames take 29% less of the VAE's work, by count

checkpointing_steps: 500
checkpoints_total_limit: 2  # each holds 16 bytes a parameter: 89 GB, by count
export_steps: 1000

eval_steps: 100
validation_prompt: a cat walks along a garden wall
validation_steps: 1000
