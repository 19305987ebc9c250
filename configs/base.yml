# A small model that trains anywhere. Every config starts from this one.
# `maxdata train --help` lists all keys.

# {stdlib} is the folder of Python's standard library.
grain_train_files: "{stdlib}/*.py"
tokenizer_path: bytes
max_target_length: 256
per_device_batch_size: 8

base_emb_dim: 128
base_num_query_heads: 8
base_num_kv_heads: 8
head_dim: 16
base_mlp_dim: 384
base_num_decoder_layers: 2

learning_rate: 3e-3
checkpoint_period: 1000
