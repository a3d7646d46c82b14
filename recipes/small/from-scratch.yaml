# A Llama of 7 million parameters that learns to summarize a paper from the words of its title.
model: llama
scratch: true
model_config: {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 4,
               num_attention_heads: 4, tie_word_embeddings: true}
tokenizer: HuggingFaceTB/SmolLM2-135M
add_tokens: [<|tags|>, <|caption|>, <|empty|>, <|short|>, <|medium|>, <|long|>]
data: data/scitldr-train.jsonl
eval_data: data/scitldr-dev.jsonl
function: recipes/tags.py:from_paper
batch: 32
epochs: 2
save_every: [1000, epoch]
out: runs/from-scratch-small
