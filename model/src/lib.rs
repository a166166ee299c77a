//! Llama, Qwen2 and Qwen3 decoders on libtorch, with LoRA and shared prefixes
