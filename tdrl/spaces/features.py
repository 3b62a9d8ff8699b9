"""The arrays inside a raw observation."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from tdrl.arrays import Array, as_array, beside, copy_as, join

LARGEST_GRID = 16  # cells a side


@dataclass(frozen=True)
class Feature:
    """One array inside a raw observation.

    Attributes:
        path: The keys and indices that lead to it. It is empty if the array is the observation.
        shape: Its shape in the raw observation.
        categories: If given, each element is one of that many integers, and is one-hot encoded.
        starts: The first of those integers, for each element.
        image: Whether it is kept as a uint8 image, and not put into the flat vector.
        axes: For a stack of frames, the order of its axes that puts height and width last.
        is_coded: Whether it holds booleans or integers. That is neither stored nor compared.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    image: bool = False
    axes: tuple[int, ...] = ()
    is_coded: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def of_array(cls, path: tuple[str | int, ...], shape: tuple[int, ...], dtype: Any) -> Self:
        """Describe an array. Bytes of at least 5 x 5, with channels or frames, are an image."""
        plain = cls(path, shape, is_coded="int" in str(dtype) or "bool" in str(dtype))
        if len(shape) not in (2, 3, 4) or not str(dtype).endswith("uint8"):
            return plain

        def likeness(axis: int) -> tuple[bool, int, int]:
            height, width = shape[axis : axis + 2]
            return height == width >= 5, min(height, width), axis

        axis = max(range(len(shape) - 1), key=likeness)  # that of the height
        if len(shape) == 4 or not (plain.channels_last or axis == len(shape) - 2):
            channels = [other for other in range(len(shape)) if other not in (axis, axis + 1)]
            image = cls(path, shape, image=True, axes=(*channels, axis, axis + 1))
        else:
            image = cls(path, shape, image=True)
        return image if min(image.image_shape[1:]) >= 5 else plain

    @property
    def size(self) -> int:
        """The number of elements that it has in the flat vector."""
        return sum(self.categories) or math.prod(self.shape)

    @property
    def channels_last(self) -> bool:
        """Whether the raw image has the shape [height, width, channels]."""
        return len(self.shape) == 3 and self.shape[2] <= min(self.shape[0], 4)

    @property
    def image_axes(self) -> tuple[int, ...]:
        """The raw image's axes, counted from its end, with height and width last."""
        usual = (2, 0, 1) if self.channels_last else range(len(self.shape))
        return tuple(axis - len(self.shape) for axis in self.axes or usual)

    @property
    def grid_axes(self) -> tuple[int, ...]:
        """For a small grid in the flat vector, the axes of its channels, height and width."""
        if self.image or self.categories or len(self.shape) != 3:
            return ()
        first, middle, last = self.shape
        channels_last = first == middle or (last <= first and middle != last)
        axes = (2, 0, 1) if channels_last else (0, 1, 2)
        return axes if all(5 <= self.shape[axis] <= LARGEST_GRID for axis in axes[1:]) else ()

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        """The image's channels, height and width. Stacked frames count as channels."""
        sizes = [self.shape[axis] for axis in self.image_axes]
        return (math.prod(sizes[:-2]), *sizes[-2:])

    def encode(self, observation: Any) -> Array:
        """Take it from a raw observation, as [*batch, size] or [*batch, *image_shape]."""
        for key in self.path:
            observation = observation[key]
        value: Array = observation if type(observation) is np.ndarray else as_array(observation)
        if value.shape == self.shape and not (self.categories or self.image):
            return value.ravel()
        batch = value.shape[: max(value.ndim - len(self.shape), 0)]
        if value.shape != (*batch, *self.shape):
            if self.image or math.prod(value.shape) != math.prod(self.shape):
                raise ValueError(f"{self.name} has shape {tuple(value.shape)}, not {self.shape}")
            batch = ()
        if self.image:
            on_cpu = isinstance(value, np.ndarray)
            is_float = value.dtype.kind == "f" if on_cpu else value.is_floating_point()
            if is_float and 0 < value.max() <= 1:
                raise ValueError(
                    f"{self.name} holds floats from 0 to 1, but its space says uint8, so it would "
                    "be black. Multiply it by 255, and give it as uint8"
                )
            axes = *range(len(batch)), *self.image_axes
            value = value.transpose(axes) if on_cpu else value.permute(axes)
            return copy_as(value, np.uint8).reshape(*batch, *self.image_shape)
        value = value.reshape(*batch, -1)
        if not self.categories:
            return value
        index = value - beside(self.starts, value)
        if not ((index >= 0) & (index < beside(self.categories, value))).all():
            raise ValueError(f"{self.name} is {observation}, which is outside its space")
        ranges = (beside(np.arange(count), value) for count in self.categories)
        return join([index[..., i, None] == each for i, each in enumerate(ranges)], -1)

    @property
    def name(self) -> str:
        """How messages refer to it, such as `observation['velocity']`."""
        return "observation" + "".join(f"[{key!r}]" for key in self.path)
