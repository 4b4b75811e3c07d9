"""The options of verl and TRL, for errors that name the equivalent setting. docs/migrating.md has the same table."""

FOREIGN_OPTIONS = {
    "policy.model": "actor_rollout_ref.model.path model_name_or_path",
    "env.tasks": "data.train_files train_dataset dataset_name",
    "eval.tasks": "data.val_files eval_dataset",
    "env.columns": "data.prompt_key",
    "env.grader": "reward.custom_reward_function.path reward.custom_reward_function.name",
    "env.rewards": "reward_funcs reward_weights",
    "env.max_turns": "actor_rollout_ref.rollout.multi_turn.max_assistant_turns max_tool_calling_iterations",
    "steps": "trainer.total_training_steps trainer.total_epochs max_steps num_train_epochs",
    "group_size": "actor_rollout_ref.rollout.n num_generations",
    "trainer.groups_per_step": "data.train_batch_size actor_rollout_ref.actor.ppo_mini_batch_size "
    "generation_batch_size per_device_train_batch_size gradient_accumulation_steps",
    "trainer.micro_batch_tokens": "actor_rollout_ref.actor.ppo_max_token_len_per_gpu "
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu",
    "sampling.max_tokens": "data.max_response_length max_completion_length",
    "policy.max_context": "data.max_prompt_length actor_rollout_ref.rollout.max_model_len vllm_max_model_length",
    "sampling.temperature": "actor_rollout_ref.rollout.temperature temperature",
    "policy.template_args": "data.apply_chat_template_kwargs chat_template_kwargs",
    "trainer.learning_rate": "actor_rollout_ref.actor.optim.lr learning_rate",
    "trainer.warmup_steps": "actor_rollout_ref.actor.optim.lr_warmup_steps "
    "actor_rollout_ref.actor.optim.lr_warmup_steps_ratio warmup_steps",
    "trainer.schedule": "actor_rollout_ref.actor.optim.lr_scheduler_type lr_scheduler_type",
    "trainer.weight_decay": "actor_rollout_ref.actor.optim.weight_decay weight_decay",
    "trainer.max_grad_norm": "actor_rollout_ref.actor.optim.clip_grad actor_rollout_ref.actor.grad_clip max_grad_norm",
    "trainer.kl_coefficient": "actor_rollout_ref.actor.kl_loss_coef actor_rollout_ref.actor.use_kl_loss beta",
    "trainer.loss": "actor_rollout_ref.actor.policy_loss.loss_mode loss_type importance_sampling_level",
    "trainer.clip_low": "actor_rollout_ref.actor.clip_ratio actor_rollout_ref.actor.clip_ratio_low epsilon",
    "trainer.clip_high": "actor_rollout_ref.actor.clip_ratio_high epsilon_high",
    "trainer.scale_advantages": "algorithm.norm_adv_by_std_in_grpo scale_rewards",
    "trainer.mask_truncated": "mask_truncated_completions",
    "trainer.focus": "algorithm.filter_groups.enable",
    "trainer.recompute": "actor_rollout_ref.model.enable_gradient_checkpointing gradient_checkpointing",
    "trainer.ranks": "trainer.n_gpus_per_node trainer.nnodes",
    "policy.lora_rank": "actor_rollout_ref.model.lora_rank lora_r use_peft",
    "policy.lora_alpha": "actor_rollout_ref.model.lora_alpha lora_alpha",
    "policy.dtype": "actor_rollout_ref.rollout.dtype bf16",
    "policy.backend": "actor_rollout_ref.rollout.name use_vllm",
    "policy.tensor_parallel_size": "actor_rollout_ref.rollout.tensor_model_parallel_size vllm_tensor_parallel_size",
    "policy.vllm": "actor_rollout_ref.rollout.gpu_memory_utilization vllm_gpu_memory_utilization",
    "eval.every": "trainer.test_freq eval_steps",
    "eval.group_size": "actor_rollout_ref.rollout.val_kwargs.n num_generations_eval",
    "eval.temperature": "actor_rollout_ref.rollout.val_kwargs.temperature",
    "trainer.checkpoint_every": "trainer.save_freq save_steps",
    "trainer.keep_checkpoints": "trainer.max_actor_ckpt_to_keep save_total_limit",
    "trackers": "trainer.logger report_to",
    "--out": "trainer.default_local_dir trainer.resume_from_path output_dir resume_from_checkpoint",
}
"""The space-separated options that each setting replaces. verl's have dots, and TRL's have none."""

USAGE_NOTES = {
    "steps": "It counts updates, not epochs.",
    "trainer.groups_per_step": "It counts the prompts of one update, not completions.",
    "trainer.micro_batch_tokens": "It counts tokens, not sequences.",
    "policy.max_context": "It includes the prompt and all completions.",
    "trainer.warmup_steps": "It is a number of steps, not a ratio.",
    "trainer.focus": "It selects tasks before sampling, and filters no groups.",
    "trainer.ranks": "It counts only the learner's GPUs, on all nodes.",
}

_ABBREVIATIONS = {"batch_size": "train_batch_size", "kl_coef": "kl_loss_coef", "warmup_ratio": "lr_warmup_steps_ratio"}
_AMBIGUOUS_NAMES = {"enable", "name", "path"}


def find_equivalent_setting(option: str) -> str | None:
    """Return the setting that replaces `option`, a name of verl or TRL or its last components, if there is one."""
    suffix = f".{_ABBREVIATIONS.get(option, option)}"
    for setting, names in FOREIGN_OPTIONS.items():
        if option not in _AMBIGUOUS_NAMES and any(f".{name}".endswith(suffix) for name in names.split()):
            return setting
    return None


def suggest_equivalent_setting(setting: str, spelling: str | None = None) -> str:
    """Return the sentences that recommend `setting`, written as `spelling` if that is given."""
    return f"The equivalent of this verl or TRL option is {spelling or setting}. {USAGE_NOTES.get(setting, '')}".strip()
