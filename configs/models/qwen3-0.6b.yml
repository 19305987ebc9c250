base_emb_dim: 1024
base_num_query_heads: 16
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 3072
base_num_decoder_layers: 28
vocab_size: 151936
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1e-6
decoder_block: qwen3
use_qk_norm: true
rope_max_timescale: 1_000_000
normalize_embedding_logits: false
logits_via_embedding: true
