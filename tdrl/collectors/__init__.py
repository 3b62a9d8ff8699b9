"""Sources of experience. Local rollouts use TorchRL's `Collector` itself."""

from tdrl.collectors.local import CollectorState, make_collector
from tdrl.collectors.offline import NoCollection

__all__ = ["CollectorState", "NoCollection", "make_collector"]
