from rollout_cli.progress import ProgressDisplay


def test_progress_prints_plain_lines_without_a_terminal(capsys):
    metrics = {
        "reward": 0.25,
        "valid_rate": 0.9,
        "cut_rate": 0.1,
        "branch_rate": 0.2,
        "signal_rate": 0.5,
        "tokens_per_second": 1234,
        "step_seconds": 10,
    }
    with ProgressDisplay("step", "rollout train [x]") as progress:
        progress.report_progress(1, 10, metrics)
    assert capsys.readouterr().err.splitlines() == [
        "To resume: rollout train [x]",
        "step  1/10  reward 0.250  valid  90%  trunc  10%  branch  20%  signal  50%  1,234 tokens/s  0:01:30 left",
    ]
