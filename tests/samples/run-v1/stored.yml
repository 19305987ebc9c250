# out/stored was written by this config at steps=4, with version 1 of every format. Never write it again.
# Only Orbax's commit_success.txt files were emptied, since they name the folder in which the run was made.
run_name: stored
base_output_directory: out
grain_train_files: a.jsonl,2;b.jsonl,1
data_split_bytes: 500
shuffle_window_tokens: 300
max_target_length: 32
global_batch_size: 6
base_emb_dim: 4
base_num_query_heads: 2
base_num_kv_heads: 1
head_dim: 2
base_mlp_dim: 8
dtype: float32
learning_rate: 0.05
learning_rate_schedule_steps: 10
save_checkpoint_on_start: false
enable_tensorboard: false
