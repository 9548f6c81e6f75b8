"""Records a TRL run's rollouts in a store, and audits them as it trains."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

import rollbook
from rollbook._store import Location, Reward

logger = logging.getLogger(__name__)


class RollbookCallback(TrainerCallback):  # type: ignore[misc]
    """For a `GRPOTrainer` with `log_completions=True` and `logging_steps=1`, since it imports what TRL logs.

    Every `every` steps, and at the end, it imports the new completions into `run`, scores them with `evaluation` if
    there is one, and diagnoses the run. A new warning is logged, and given to `on_finding`. `findings` has the latest.
    """

    def __init__(
        self,
        run: str,
        store: Location | None = None,
        *,
        evaluation: Reward | None = None,
        every: int = 10,
        on_finding: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        if every < 1:
            raise rollbook.BadInput(f"every is {every}, and must be at least 1")
        self.run = run
        self.store = rollbook.open(store)
        self.evaluation = evaluation
        self.every = every
        self.on_finding = on_finding
        self.findings: list[dict[str, Any]] = []
        self._told: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not getattr(args, "log_completions", False):
            raise rollbook.BadInput("RollbookCallback needs log_completions=True in the trainer's config")
        if args.logging_steps != 1:
            logger.warning("rollbook: TRL logs only the last batch before each log, so set logging_steps=1 to keep all")

    # TRL writes a step's completions after every other hook of that step.
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step and state.global_step % self.every == 0:
            self._audit(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._audit(args, state)

    def _audit(self, args: Any, state: Any) -> None:
        if not state.is_world_process_zero:
            return
        try:
            self.store.import_logs(Path(args.output_dir, "completions"), self.run, from_="trl")
            if self.evaluation is not None:
                self.store.rescore(evaluation=self.evaluation, run=self.run)
            self.findings = self.store.diagnose(self.run)
        except rollbook.RollbookError as error:
            logger.warning("rollbook: not audited, and training goes on: %s", error)
            return
        for finding in self.findings:
            if finding["severity"] != "note" and finding["rule"] not in self._told:
                self._told.add(finding["rule"])
                logger.warning("rollbook: %s: %s %s", finding["rule"], finding["summary"], finding["advice"])
                if self.on_finding:
                    self.on_finding(finding)
