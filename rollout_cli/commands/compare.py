from envs.support.storage import resolve_location
from rollout_cli.progress import escape_control_characters


def compare(before: str, after: str, /) -> None:
    """Compare two evaluations, task by task.

    Args:
        before: The baseline: the directory or URI of an `eval` or `collect` run, or one under a training run's eval/.
        after: The evaluation to compare with the baseline, in the same form.
    """
    from rollout.evaluation.scores import compare_runs
    from rollout.evaluation.tables import format_comparison_table

    comparison = compare_runs(resolve_location(before), resolve_location(after))
    print(escape_control_characters(format_comparison_table(comparison)))
