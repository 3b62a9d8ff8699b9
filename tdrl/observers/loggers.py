"""Passing a run's rows and videos on to TorchRL's loggers, on the one axis `step`."""

import importlib
import io
import json
import os
import secrets
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdrl.errors import TdrlError, log, require_package
from tdrl.files import write_atomically
from tdrl.observers.metrics import read_metrics
from tdrl.protocols import Observer, RunView
from tdrl.randomness import GlobalRandomState
from tdrl.secrecy import without_paths

# W&B's own records tell of the machine, and the command line or the console could hold a secret.
_PRIVATE: dict[str, Any] = {
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **{"disable_git": True, "save_code": False, "x_save_requirements": False},
    **{"console": "off", "host": ""},
}


class TensorBoard:
    """Writes event files to `folder`, with the run's `config` as text."""

    def __init__(self, folder: Path, name: str, group: str, config: Mapping[str, Any]) -> None:
        from torchrl.record.loggers import TensorboardLogger

        self._logger = TensorboardLogger(folder.name, str(folder.parent))
        lines = json.dumps(config, indent=2).splitlines()  # indented, so Markdown leaves it alone
        self._logger.experiment.add_text("config", "\n".join(f"    {line}" for line in lines))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Log scalars by name."""
        for name, value in values.items():
            self._logger.log_scalar(name, value, step)
        self._logger.experiment.flush()

    def log_video(self, step: int, path: Path) -> None:
        """Log a video file as a GIF of half its size."""
        import imageio.v2 as imageio
        from PIL import Image
        from tensorboard.compat.proto.summary_pb2 import Summary

        # TensorBoard plays only GIFs. TorchRL's own way to one needs MoviePy.
        with imageio.get_reader(path) as reader:
            frames = [Image.fromarray(frame).reduce(2) for frame in reader.iter_data()]
            about = reader.get_meta_data()
        milliseconds = 1000 / about["fps"] if "fps" in about else about.get("duration", 50)
        gif = io.BytesIO()
        frames[0].save(
            gif, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
        )
        width, height = frames[0].size
        image = Summary.Image(width=width, height=height, encoded_image_string=gif.getvalue())
        summary = Summary(value=[Summary.Value(tag="eval/video", image=image)])
        self._logger.experiment.file_writer.add_summary(summary, step)

    def close(self) -> None:
        """Complete the files."""
        self._logger.experiment.close()


class WeightsAndBiases:
    """Logs to the W&B run `name` in `group`, whose id is kept in `folder`.

    A `wandb_name` or an `experiment` in `config` wins over W&B's own settings, such as WANDB_NAME,
    and those win over `name` and `group`.
    """

    def __init__(self, folder: Path, name: str, group: str, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = wandb = importlib.import_module("wandb")
        from torchrl.record.loggers import WandbLogger

        identity = folder / "id"  # a resumed run goes on in the same W&B run
        if not (identity.exists() and identity.stat().st_size):
            write_atomically(identity, secrets.token_hex(4).encode())
        try:
            theirs = wandb.setup().settings
            offline = _is_offline(wandb)
            self._run = WandbLogger(
                config.get("wandb_name") or theirs.run_name or name,
                save_dir=folder.parent,
                id=identity.read_text(),
                project=theirs.project or "tdrl",
                log_env_packages=False,
                group=(config.get("experiment") or theirs.run_group or group)[:120],
                tags=[*(theirs.run_tags or ()), *config.get("wandb_tags", ())] or None,
                config=dict(config),
                mode="offline" if offline else None,
                resume="allow",  # offline too: `wandb sync` then joins the segments
                reinit="create_new",
                settings=wandb.Settings(silent=True, **_PRIVATE),
            ).experiment
        except (wandb.Error, ValueError) as error:
            raise TdrlError(
                f"W&B did not start: {error} To log locally, set WANDB_MODE=offline."
            ) from error
        # W&B's own step only ever rises, and it would drop a row that comes late.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Log values by name."""
        self._run.log({**values, "step": step})

    def log_video(self, step: int, path: Path) -> None:
        """Log a video file."""
        self.log(step, {"eval/video": self._wandb.Video(str(path), format=path.suffix[1:])})

    def close(self) -> None:
        """Complete the W&B run."""
        self._run.finish()


KINDS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_loggers(names: tuple[str, ...]) -> None:
    """Refuse loggers that are unknown or not installed."""
    for name in names:
        if name not in KINDS:
            raise TdrlError(f"--logger takes {' and '.join(KINDS)}, not {name!r}.")
        require_package(name, f"--logger {name}")


class GivenLogger:
    """Logs to a TorchRL `Logger` of the user's, which it leaves open."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        identity = type(logger).__name__, logger.exp_name, str(logger.log_dir)
        self.folder = f"loggers/{zlib.crc32(repr(identity).encode()):08x}"

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Log the settings as numbers and text, since some loggers take no other values."""
        self._logger.log_hparams(
            {k: v if isinstance(v, str | int | float) else json.dumps(v) for k, v in config.items()}
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Log scalars by name."""
        self._logger.log_metrics(dict(values), step=step)

    def log_video(self, step: int, path: Path) -> None:
        """Log a video file's frames."""
        import imageio.v2 as imageio

        with imageio.get_reader(path) as reader:
            frames = np.stack([frame[..., :3] for frame in reader.iter_data()])
        video = torch.from_numpy(frames).permute(0, 3, 1, 2)[None]
        try:
            with GlobalRandomState().forked(0):
                self._logger.log_video("eval/video", video, step=step)
        except Exception as error:  # most of them need further packages for it
            log.warning(f"{self._logger} did not take the video {path}: {error!r:.200}")

    def close(self) -> None:
        """Write out what is pending."""
        self._logger.flush()


class LoggerObserver(Observer):
    """Passes a run's rows on to a logger once each, though a resumed run writes some again.

    Args:
        logger: The name of one of `KINDS`, or a TorchRL `Logger`.
    """

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def on_start(self, run: RunView) -> None:
        with GlobalRandomState().forked(0):  # loggers may draw from the global generators
            self._output, folder = self._open(run)
        self._bookmark, self._repeats_until = folder / "last_step", -1
        with suppress(OSError, ValueError):
            self._repeats_until = int(self._bookmark.read_text())
        if run.rank == 0:  # a logger that was added on resuming lacks the rows so far
            self._pass_on(read_metrics(run.metrics.path))

    def on_row(self, run: RunView, row: Mapping[str, Any]) -> None:
        self._pass_on([row])

    def on_video(self, run: RunView, path: Path) -> None:
        self._output.log_video(run.step, path)

    def on_close(self, run: RunView) -> None:
        self._output.close()

    def _open(self, run: RunView) -> tuple[Any, Path]:
        config, logger = run.config, self._logger
        settings = {"algorithm": config.algorithm, **without_paths(config.as_json())}
        if isinstance(logger, str):
            (folder := run.path / logger).mkdir(exist_ok=True)
            group = config.experiment or f"{config.algorithm}_{config.env_name}"
            return KINDS[logger](folder, run.path.absolute().name, group, settings), folder
        given = GivenLogger(logger)
        (folder := run.path / given.folder).mkdir(parents=True, exist_ok=True)
        if run.rank == 0:
            given.log_config(settings)
        return given, folder

    def _pass_on(self, rows: Iterable[Mapping[str, Any]]) -> None:
        last = None
        for row in rows:
            if row["step"] > self._repeats_until:
                last = row["step"]
                values = {k: value for k, value in row.items() if k != "step" and value is not None}
                self._output.log(last, values)
        if last is not None:
            write_atomically(self._bookmark, str(last).encode())


def _is_offline(wandb: Any) -> bool:
    if wandb.run is not None:  # beside a run of the user's own, `login` gives no answer
        return bool(wandb.run.offline)
    if (mode := wandb.setup().settings.mode) != "online":
        return mode in ("offline", "dryrun")
    if wandb.login(prompt=False, verify=False):
        return False
    log.info("W&B is not logged in, so it logs offline. `wandb sync` uploads such a run later.")
    return True
