base_emb_dim: 4096
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 12288
base_num_decoder_layers: 36
vocab_size: 151936
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1e-6
decoder_block: qwen3
use_qk_norm: true
rope_max_timescale: 1_000_000
normalize_embedding_logits: false
logits_via_embedding: false
