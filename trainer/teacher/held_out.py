"""The KL divergence from the teacher on the episodes of a dump."""

import io

import numpy as np
import pyarrow.parquet as pq

from envs.support.storage import Location
from rollout.dump.reader import list_shards
from trainer.data.samples import TrainingSample
from trainer.learner.worker_group import LearnerGroup
from trainer.teacher.base import Teacher, score_samples


def measure_dump_kl(teacher: Teacher, learner: LearnerGroup, directory: Location) -> dict[str, float]:
    """Return `teacher_kl` on the sampled tokens of the dump in `directory`, unless it has none."""
    total, token_count = 0.0, 0
    for shard in list_shards(directory, "tokens").values():
        samples = []
        for row in pq.read_table(io.BytesIO(shard.read_bytes())).to_pylist():
            if len(positions := np.flatnonzero(row["mask"])):
                tokens, logprobs = np.array(row["token_ids"], np.int32), np.array(row["logprobs"])[positions]
                samples.append(TrainingSample.from_positions(tokens, positions, logprobs))
        for sample, teacher_logprobs in zip(samples, score_samples(teacher, learner, samples), strict=True):
            total += float((sample.sampler_logprobs[sample.positions] - teacher_logprobs).sum())
            token_count += len(teacher_logprobs)
    return {"teacher_kl": total / token_count} if token_count else {}
