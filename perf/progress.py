"""How far off the finish time of a steady tqdm job is on its first run, with real processes."""

import sys
import tempfile
import time
from pathlib import Path

from harness.fleet import Fleet

from gpudeck import JobRequest

_SCRIPT = "import time, tqdm\nfor _ in tqdm.trange(600): time.sleep(0.1)"


def main() -> None:
    predictions: list[tuple[float, float | None]] = []
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        fleet.start_agent()
        job = fleet.client.submit(JobRequest(cmd=[sys.executable, "-c", _SCRIPT]))
        while not (job := fleet.client.job(job.id, wait_s=1)).state.is_final:
            predictions.append((time.time(), job.eta_remaining_p50_s))
    assert job.started_at and job.finished_at and job.exit_code == 0
    began, ended = job.started_at.timestamp(), job.finished_at.timestamp()
    errors_s = [
        float("inf") if left_s is None else abs(at + left_s - ended)
        for at, left_s in predictions
        if at >= began + (ended - began) / 5
    ]
    worst = (
        f"{max(errors_s):.2f} s, {max(errors_s) / (ended - began):.1%} of its {ended - began:.0f} s"
    )
    print(f"From a fifth on, the worst of {len(errors_s)} finish times was off by {worst}.")


if __name__ == "__main__":
    main()
