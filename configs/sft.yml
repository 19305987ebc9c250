# Fine-tunes a published model for one epoch. Give load_hf_model and grain_train_files.

grain_train_files: ""
tokenizer_path: ""
use_sft: true
sft_train_on_completion_only: true
num_epoch: 1
max_target_length: auto
per_device_batch_size: 1

learning_rate: auto
warmup_steps_fraction: 0.03
adam_weight_decay: 0
save_checkpoint_on_start: false
