def test_a_model_is_warned_of_text_that_has_no_effect(ai, broker, tmp_path):
    broker.agent()
    (tmp_path / "job.sh").write_text("#SBATCH --gres=gpu:1\n")
    warning = ai("submit", cmd=["bash", "job.sh", "{lr}"], cwd=str(tmp_path))["warning"]
    assert "#SBATCH lines in job.sh" in warning and "{lr} stays as it is" in warning
