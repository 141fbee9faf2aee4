# A LoRA for CogVideoX-5b on one 24 GB GPU.
#   python train_cogvideox_lora.py --config examples/lora-5b-24gb.yaml --data_root clips
pretrained_model_name_or_path: zai-org/CogVideoX-5b
output_dir: runs/lora-5b
resume_from_checkpoint: latest  # the same command starts the run and continues it

rank: 64
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 100
max_train_steps: 2000
caption_dropout_p: 0.05  # keeps the empty prompt, which guidance uses, in training

memory_budget: 22.5  # GiB; leave it out to use whatever is free
checkpointing_steps: 250
checkpoints_total_limit: 3

eval_steps: 100
validation_prompt: a cat walks along a garden wall  # join several with :::
validation_steps: 500
