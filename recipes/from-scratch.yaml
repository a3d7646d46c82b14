# A 200M Llama from random weights. To continue from an earlier run, set model to its model/ and
# remove scratch, model_config, tokenizer and add_tokens. Then method may be lokr or loha (LyCORIS).
model: llama
scratch: true
method: full
model_config: {hidden_size: 768, intermediate_size: 2304, num_hidden_layers: 20,
               num_attention_heads: 12, max_position_embeddings: 2048}
tokenizer: TinyLlama/TinyLlama-1.1B-Chat-v1.0
chat_template: none
add_tokens: [<|tags|>, <|caption|>, <|empty|>, <|short|>, <|medium|>, <|long|>]
data: [data/photos.jsonl, data/drawings.jsonl]  # With the columns tags and caption.
function: recipes/tags.py:make_example
max_length: 768
overflow: trim
batch: 1024
epochs: 5
devices: 4
precision: bf16
optimizer: adamw
lr: 5e-5
betas: [0.9, 0.98]
weight_decay: 0.01
schedule: cosine
min_lr: 0.01
warmup: 100
save_every: [1000, epoch]
