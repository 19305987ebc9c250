# out/stored was written by this config at steps=5, with checkpoints of version 3. Never write it again.
base_config: sft.yml
run_name: stored
base_output_directory: out
tokenizer_path: ./tokenizer
use_sft: false
sources:
  - {name: texts, files: texts.jsonl.gz}
  - {name: few, files: few.jsonl}
  - {name: same, files: same.jsonl}
num_epoch: 3
packing: false
data_split_bytes: 150
shuffle_window_tokens: 320
max_target_length: 32
global_batch_size: 12
learning_rate_schedule_steps: 50
base_emb_dim: 4
base_num_query_heads: 1
base_num_kv_heads: 1
head_dim: 4
base_mlp_dim: 4
base_num_decoder_layers: 1
dtype: float32
learning_rate: 0.01
enable_tensorboard: false
