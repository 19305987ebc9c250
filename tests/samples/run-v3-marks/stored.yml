# out/stored was written by this config at steps=3, with checkpoints of version 3. Never write it again.
base_config: sft.yml
run_name: stored
base_output_directory: out
tokenizer_path: bytes
sources:
  - {name: chats, files: chats.jsonl, held_out_fraction: 0.2}
  - {name: ids, files: ids.jsonl, tokenize: false, columns: input_ids}
  - {name: texts, files: texts.jsonl}
mixture_stages:
  - {step: 5, weights: {chats: 7, ids: 2, texts: 1}}
  - {step: 6, weights: {chats: 6, ids: 3, texts: 1}}
  - {step: 7, weights: {chats: 7, ids: 2, texts: 1}}
num_epoch: 2
data_split_bytes: 1000
max_target_length: 72
global_batch_size: 3
learning_rate_schedule_steps: 12
base_emb_dim: 4
base_num_query_heads: 1
base_num_kv_heads: 1
head_dim: 4
base_mlp_dim: 4
base_num_decoder_layers: 1
dtype: float32
learning_rate: 0.01
enable_tensorboard: false
