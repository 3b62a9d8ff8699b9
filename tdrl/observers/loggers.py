"""TensorBoard and Weights & Biases through TorchRL's loggers, on the one axis `step`."""

import importlib
import io
import json
import netrc
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tdrl.errors import TdrlError, log, require_package


class TensorBoard:
    def __init__(self, folder: Path, name: str, group: str, config: Mapping[str, Any]) -> None:
        from torchrl.record.loggers import TensorboardLogger

        self._logger = TensorboardLogger(folder.name, str(folder.parent))
        lines = json.dumps(config, indent=2).splitlines()  # indented, so Markdown leaves it alone
        self._logger.experiment.add_text("config", "\n".join(f"    {line}" for line in lines))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._logger.log_scalar(name, value, step)
        self._logger.experiment.flush()

    def log_video(self, step: int, path: Path) -> None:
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
        self._logger.experiment.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, name: str, group: str, config: Mapping[str, Any]) -> None:
        offline = _is_offline()
        if offline:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = wandb = importlib.import_module("wandb")
        from torchrl.record.loggers import WandbLogger

        identity = folder / "id"  # a resumed run goes on in the same W&B run
        if not identity.exists():
            identity.write_text(secrets.token_hex(4))
        # Its own record of the command line and the console could hold a broker's password.
        private = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
        try:
            self._run = WandbLogger(
                name,
                save_dir=folder.parent,
                id=identity.read_text(),
                project=os.environ.get("WANDB_PROJECT", "tdrl"),
                log_env_packages=False,
                group=group[:120],
                config=dict(config),
                mode="offline" if offline else None,
                resume=None if offline else "allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True, **private),
            ).experiment
        except wandb.Error as error:
            raise TdrlError(
                f"W&B did not start: {error} To log locally, set WANDB_MODE=offline."
            ) from error
        # W&B's own step only ever rises, and it would drop a row that comes late.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({**values, "step": step})

    def log_video(self, step: int, path: Path) -> None:
        self.log(step, {"eval/video": self._wandb.Video(str(path), format=path.suffix[1:])})

    def close(self) -> None:
        self._run.finish()


KINDS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_loggers(names: tuple[str, ...]) -> None:
    for name in names:
        if name not in KINDS:
            raise TdrlError(f"--logger takes {' and '.join(KINDS)}, not {name!r}.")
        require_package(name, f"--logger {name}")


class Mirror:
    """Passes a run's rows on to a logger once each, though a resumed run writes some again."""

    def __init__(self, kind: str, run_dir: Path, group: str, config: Mapping[str, Any]) -> None:
        folder = run_dir / kind
        folder.mkdir(exist_ok=True)
        self.logger = KINDS[kind](folder, run_dir.absolute().name, group, config)
        self._bookmark, self._repeats_until = folder / "last_step", -1
        with suppress(OSError, ValueError):
            self._repeats_until = int(self._bookmark.read_text())

    def add(self, row: Mapping[str, Any]) -> None:
        if row["step"] > self._repeats_until:
            values = {
                key: value for key, value in row.items() if key != "step" and value is not None
            }
            self.logger.log(row["step"], values)
            self._bookmark.write_text(str(row["step"]))


def _is_offline() -> bool:
    mode = os.environ.get("WANDB_MODE", "").lower()
    if mode or os.environ.get("WANDB_API_KEY"):
        return mode in ("offline", "dryrun")
    with suppress(OSError, netrc.NetrcParseError):
        if any("wandb" in host for host in netrc.netrc(os.environ.get("NETRC")).hosts):
            return False
    log.info("There is no W&B key, so W&B logs offline. `wandb sync` uploads such a run later.")
    return True
