"""A simulated job's use of its cards, and the metrics and progress that the job prints."""

import random
import time

from load_generator.workload import Json, random_run_s

_LINE = b"step 1200/50000  loss 1.2345  lr 3.0e-04  grad_norm 0.8123  tokens_per_s 48211\n"
_METRICS = ("loss", "lr", "grad_norm", "tokens_per_s")
# The seconds between a job's lines. None is a job that prints nothing.
_PRINT_INTERVALS_S = (None, None, 2, 5, 10, 30)


class SimulatedJob:
    """An attempt that a simulated agent pretends to run. Its output follows from the time."""

    def __init__(self, key: str, claim: Json, run_s: float | None = None) -> None:
        self.key, self.claim = key, claim
        self.id = int(key.partition(".")[0])
        rng = random.Random(self.id)  # so that all the ranks of a job end together
        self.run_s = run_s or random_run_s(rng)
        self.print_interval_s = rng.choice(_PRINT_INTERVALS_S)
        self.began_at: float | None = None
        """None while a rank of a multi-node job waits for the others."""
        self.ends_at = float("inf")
        self.was_stopped = False
        self.rank: int | None = None
        """Set in a multi-node job."""
        self.log_sent = 0
        self.steps_sent = 0

    @property
    def has_ended(self) -> bool:
        return self.ends_at <= time.monotonic()

    @property
    def log_size(self) -> int:
        return self._steps() * len(_LINE)

    @property
    def vram_gb(self) -> float:
        return 0.8 * float(self.claim["vram_gb"] or 20)

    def start(self) -> None:
        self.began_at = time.monotonic()
        self.ends_at = self.began_at + self.run_s

    def end(self, *, stopped: bool) -> None:
        if not self.has_ended:
            self.ends_at, self.was_stopped = time.monotonic(), stopped

    def unsent_log(self) -> bytes:
        return _LINE * ((self.log_size - self.log_sent) // len(_LINE))

    def report(self) -> Json:
        """Return the attempt's part of a report. An end brings the whole series of its metrics."""
        report: Json = {"key": self.key, "claim": self.claim}
        if self.began_at is None:
            report["ready_port"] = 29500
        else:
            report |= {"started_ago_s": time.monotonic() - self.began_at, "pid": 1}
            report |= {"accepts": ["signal", "tunnel"], "timings_ms": {"spawn": 2}}
        if self.has_ended:
            report["end"] = {
                "exit_code": 143 if self.was_stopped else 0,
                "stopped": self.was_stopped,
                "log_size": self.log_size,
                "log_tail": self.unsent_log(),
                "metrics": self._metrics_since(0),
            }
        return report

    def usage(self, rng: random.Random) -> Json:
        """Return the attempt's part of a heartbeat, with the points that are new since the last."""
        usage: Json = {"key": self.key, "cpu_percent": 100 * rng.random(), "ram_gb": 4}
        if self.claim["gpus"]:
            usage |= {"gpu_percent": rng.uniform(50, 100), "vram_gb": self.vram_gb}
        steps = self._steps()
        if steps:
            left_s = max(0, self.ends_at - time.monotonic())
            usage |= {"progress": 1 - left_s / self.run_s, "remaining_s": left_s}
            usage |= {"position": f"step {steps}", "log_size": self.log_size}
            usage["metrics"] = self._metrics_since(self.steps_sent)
            self.steps_sent = steps
        return usage

    def _steps(self) -> int:
        if self.began_at is None or self.print_interval_s is None:
            return 0
        return int((min(time.monotonic(), self.ends_at) - self.began_at) / self.print_interval_s)

    def _metrics_since(self, sent: int) -> Json | None:
        steps, interval_s = self._steps(), self.print_interval_s or 0
        if steps == sent:
            return None
        points = [
            (step, round(3 / step**0.3, 4), (steps - step) * interval_s)
            for step in range(sent + 1, steps + 1)[-500:]
        ]
        series = {name: {"points": points} for name in _METRICS}
        return {"main": "loss", "series": series, "whole": sent == 0}
