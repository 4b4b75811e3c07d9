"""A script that submits the answers on stdin with the openenv package's client, and runs its runtime checks."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from openenv.core.env_server.types import Action
from openenv.core.generic_client import GenericEnvClient
from openenv.validation.graders.runtime import basic
from openenv.validation.parsers.openenv_yaml import OpenEnvYamlParser
from openenv.validation.runtime.collector import collect_runtime_evidence
from openenv.validation.runtime.contracts import RuntimePlan


class Answer(Action):
    answer: str


async def run_episodes(url, scripts):
    results = []
    async with GenericEnvClient(base_url=url) as client:
        for task_id, answers in scripts:
            prompt, steps = (await client.reset(task_id=task_id)).observation["prompt"], []
            for answer in answers:
                result = await client.step(Answer(answer=answer))
                steps.append([result.reward, result.done, result.observation.get("feedback")])
                if result.done:
                    break
            assert (await client.state())["step_count"] == len(steps)
            results.append([prompt, steps])
    return results


def run_runtime_checks(url, deploy_directory):
    """Return the statuses of the checks that `openenv validate` runs on a container that it has built."""
    plan = RuntimePlan(plan_schema_version="1", reset={"episode_id": "e", "seed": 1}, actions=[{"answer": "no"}] * 3)
    evidence = collect_runtime_evidence(url, plan, episode_timeout_s=60)
    subject = SimpleNamespace(manifest=OpenEnvYamlParser().parse(Path(deploy_directory)), runtime_evidence=evidence)
    graders = (basic.RewardWellFormedGrader, basic.ObservationSchemaGrader, basic.StateContractGrader)
    return [grader().run(subject).status.value for grader in graders]


if __name__ == "__main__":
    url, deploy_directory = sys.argv[1:]
    episodes = asyncio.run(run_episodes(url, json.load(sys.stdin)))
    print(json.dumps({"episodes": episodes, "checks": run_runtime_checks(url, deploy_directory)}))
