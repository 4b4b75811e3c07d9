"""Print the rewards of constant answers on a task file: `python -m envs.quant_desk.guessing FILE`."""

import sys
from pathlib import Path

from envs.errors import InputError
from envs.quant_desk.prepare import prepare_task
from envs.rewards.constant_baseline import find_best_constant_answers
from envs.task_files import read_tasks

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        for answer, reward in find_best_constant_answers(list(read_tasks(Path(sys.argv[1]), prepare_task)), attempts=3):
            print(f"{reward:.3f}  {answer}")
    except InputError as error:
        sys.exit(str(error))
