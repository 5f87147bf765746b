"""The settings as typed keywords, for editors and type checkers. `make interface` writes this file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

FilePath = str | os.PathLike[str]


class TuneSettings(TypedDict, total=False):
    export: FilePath | None
    config: FilePath | None
    resume: bool
    overwrite: bool
    tokenizer: FilePath
    encoding: str | None
    text_field: str
    chat_template: FilePath | None
    columns: Mapping[str, str] | Sequence[str]
    ignore_fields: Sequence[str]
    objective: Literal["auto", "sft", "dpo", "kto", "custom"]
    prompt_format: Literal["auto", "chat", "plain"]
    whole_chats: bool
    parse_special_tokens: bool
    special_tokens_as_text: bool
    skip_bad_records: bool
    data_weights: Sequence[float]
    val_fraction: float | None
    val_data: Any
    val_split: Literal["content", "position"]
    short_block_size: int | None
    pack: bool
    pack_min_rows: int
    allow_changed_data: bool
    steps: int | None
    epochs: float | Literal["auto"] | None
    batch_size: int
    seed: int
    init_from: FilePath | None
    base: FilePath | None
    grow_embeddings: bool
    rehearsal: float
    block_size: int | Literal["auto"]
    dropout: float
    attention_dropout: float
    method: Literal["full", "lora", "window", "chunks"]
    train_embeddings: bool
    train_unlearnt_tokens: bool
    train_tokens: Sequence[int]
    lora: int | None
    lora_alpha: float | None
    lora_targets: Sequence[str]
    active_fraction: float | Literal["auto"]
    reselect_interval: int | None
    relative_rate: bool
    chunk_size: int
    warmup_steps: int
    anneal_steps: int
    policy: Any
    budget: Literal["chunks", "weights"]
    sparse_dx: bool
    optimizer_state: Literal["full", "compact"]
    learning_rate: float | Literal["auto"]
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    bias_correction: bool
    grad_clip: float
    warmup_ratio: float
    lr_min_ratio: float
    optimizer: Any
    input_scaling: bool
    beta: float | None
    device: Literal["auto", "cpu", "gpu", "cuda", "tpu"]
    dtype: Any
    implementation: Literal["auto", "xla", "triton", "mosaic"]
    grad_accum: int | Literal["auto"]
    remat: bool | Literal["auto"]
    tile_mlp: bool | Literal["auto"]
    offload_activations: bool | Literal["auto"]
    offload: bool | Literal["auto"]
    offload_optimizer: bool | Literal["auto"]
    steps_per_call: int | None
    tensor_parallel: int
    data_parallel: int | None
    device_memory: float | None
    host_memory: float | None
    precision: Literal["auto", "bf16", "fp8", "int8"]
    resting_precision: Literal["auto", "bf16", "fp8"]
    float32_logits: bool
    shard_weights: bool | Literal["auto"]
    log_interval: int
    eval_interval: int | Literal["auto"]
    save_interval: int | Literal["auto"]
    keep_checkpoints: int | Literal["auto"]
    tensorboard: bool
    wandb: bool
    sample_prompt: str | None
    eval_generate: bool
    answer_pattern: str | None
    max_new_tokens: int | None
    eval_at_start: bool
    other_data: Any
    patience: int | None


class TrainSettings(TuneSettings, total=False):
    n_layer: int
    n_head: int
    n_embd: int
    n_kv_head: int | None
    norm: Literal["layer", "rms"]
    norm_eps: float
    use_rope: bool
    rope_theta: float
    rope_factor: float
    rope_short_wavelength: float
    rope_long_wavelength: float
    gelu: Literal["erf", "tanh"]
    use_bias: bool
    use_head_bias: bool
    use_swiglu: bool
    swiglu_intermediate_size: int | None
    use_qk_norm: bool
    weight_tying: bool
    causal_window_size: int
    sae_k: int
    ntm_memory_slots: int
    use_bridge: bool
    max_positions: int | None
    head_dim: int | None
    intermediate_size: int | None
    gate_activation: Literal["silu", "gelu"]
    biased_layers: Literal["all", "attention", "qkv", "mlp"]
    norm_placement: Literal["pre", "post", "sandwich"]
    zero_centered_norm: bool
    qk_norm_across_heads: bool
    parallel_residual: bool
    scale_embeddings: bool
    attention_scale: float | None
    attention_softcap: float | None
    logit_softcap: float | None
    sliding_window: int | None
    full_attention_layers: Sequence[int]
    no_rope_layers: Sequence[int]
    rope_fraction: float
    rope_local_theta: float | None
    rope_scaling: Literal["llama3", "linear", "yarn", "longrope", "proportional"]
    rope_attention_factor: float
    rope_original_positions: int | None
    rope_short_factors: Sequence[float]
    rope_long_factors: Sequence[float]
    model_type: str | None
    yarn_unused_keys: Sequence[str]
    embedding_multiplier: float
    residual_multiplier: float
    logit_divisor: float
    query_growth: float
    attention_gate: bool
    linear_attention_layers: Sequence[int]
    linear_key_heads: int
    linear_value_heads: int
    linear_key_dim: int
    linear_value_dim: int
    linear_conv_size: int
    full_head_dim: int | None
    full_kv_heads: int | None
    keys_as_values: bool
    use_v_norm: bool
    shared_kv_layers: int
    double_shared_mlp: bool
    layer_input_dim: int
    scale_blocks: bool
    n_experts: int
    active_experts: int
    normalize_routing: bool
    shared_expert_size: int
    clamped_swiglu: bool
    attention_sinks: bool
    yarn_truncate: bool
    weight_density: float
    weight_block: int
    sparse_layers: Literal["mlp", "all"]
    weight_schedule: Literal["rigl", "set", "gradual", "fixed"]
    prune_interval: int
    prune_until: float
    regrow_share: float
    calibration_rows: int
