"""Search SAC's learning rate and batch size with Optuna, which prunes poor trials as they run.

pip install optuna
python recipes/custom_optuna_search.py --env Pendulum-v1 --trials 12
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tdrl
from tdrl.cli import launch
from tdrl.errors import require_package


@dataclass(frozen=True)
class Settings:
    env: str = "Pendulum-v1"
    steps: int = 8_000
    trials: int = 12
    seed: int = 0
    run_dir: str = "runs/search"


def main(settings: Settings) -> None:
    require_package("optuna", "This recipe")
    import optuna

    def objective(trial: optuna.Trial) -> float:
        def prune(row: Mapping[str, Any]) -> bool:
            if "eval/return" in row:
                trial.report(row["eval/return"], row["step"])
            return "eval/return" in row and trial.should_prune()

        result = tdrl.train(
            "sac",
            env=settings.env,
            steps=settings.steps,
            warmup=settings.steps // 8,
            eval_every=settings.steps // 4,
            lr=trial.suggest_float("lr", 1e-4, 1e-2, log=True),
            batch_size=trial.suggest_categorical("batch_size", [64, 128]),
            learner="traced",  # trials this short would not earn their compiling back
            video=False,
            run_dir=Path(settings.run_dir, f"trial{trial.number}"),
            callbacks=[prune],
        )
        if not result.finished or result.eval_return is None:
            raise optuna.TrialPruned
        return result.eval_return

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=settings.seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(objective, n_trials=settings.trials)
    print(f"Best: {study.best_params}, with return {study.best_value:.1f}.")


if __name__ == "__main__":
    launch(Settings, main)
