# out/stored was written by this config at steps=4, with checkpoints of version 3. Never write it again.
base_config: sft.yml
run_name: stored
base_output_directory: out
load_hf_model: ./model
tokenizer_path: bytes
grain_train_files: chats.jsonl
lora_rank: 1
lora_target_modules: [v_proj, down_proj]
num_epoch: 2
data_split_bytes: 2000
max_target_length: 160
global_batch_size: 4
dtype: float32
learning_rate: 0.05
learning_rate_schedule_steps: 10
enable_tensorboard: false
