"""TRL's GRPOTrainer, trained on the multi-attempt episodes of `rollout serve`.

mkdir -p runs/trl && rollout serve --allow runs/trl
python examples/trl_grpo.py --out runs/trl
"""

import argparse
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollout.client import Client

GROUP_SIZE, GROUPS_PER_STEP = 4, 4


class WeightSyncCallback(TrainerCallback):
    def __init__(self, client, directory):
        self.client, self.directory = client, directory

    def on_step_end(self, *_, model, **__):
        model.save_pretrained(self.directory, save_original_format=False)
        self.client.update_weights(self.directory)

    on_train_begin = on_step_end  # The server may still have the weights of an earlier run.


def service_reward(rewards, **_):
    return rewards


def train_policy(client, out, steps, learning_rate=1e-6):
    def run_rollouts(task_ids, trainer):
        # TRL repeats each prompt once for each episode of its group.
        ids = client.submit(task_ids[::GROUP_SIZE], GROUP_SIZE)
        groups = {event["id"]: event for event in client.stream()}
        batch = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": [], "rewards": []}
        for group in map(groups.get, ids):
            if group["status"] != "finished":
                raise RuntimeError(f"A group of {group['task_id']} is {group['status']}: {group['error']}")
            for episode in group["episodes"]:
                if episode["branches"]:
                    raise RuntimeError(f"An episode of {group['task_id']} has branches, but TRL takes one sequence.")
                start = episode["turns"][0]["start"]
                batch["prompt_ids"].append(episode["tokens"][:start])
                batch["completion_ids"].append(episode["tokens"][start:])
                batch["logprobs"].append(episode["logprobs"][start:])
                batch["env_mask"].append(episode["mask"][start:])  # The feedback between attempts is not trained on.
                batch["rewards"].append(episode["reward"])
        return batch

    policy = client.policy()
    config = GRPOConfig(
        out,
        max_steps=steps,
        learning_rate=learning_rate,
        temperature=policy["temperature"],
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=GROUPS_PER_STEP,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
    )
    # The service has the prompts and the golds, so the dataset's prompt column contains task ids.
    tasks = Dataset.from_dict({"prompt": [task["task_id"] for task in client.tasks()]})
    weight_sync = WeightSyncCallback(client, Path(out, "weights"))
    trainer = GRPOTrainer(
        policy["model"], service_reward, config, tasks, callbacks=[weight_sync], rollout_func=run_rollouts
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8100")
    parser.add_argument("--out", required=True, help="a directory passed to the server's --allow")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    train_policy(Client(arguments.url), arguments.out, arguments.steps)
