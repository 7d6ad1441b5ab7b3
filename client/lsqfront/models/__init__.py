"""Builders of common problems. Each returns a `Problem` and holds no solver."""

from lsqfront.models.beacons import beacons
from lsqfront.models.dynamics import Target, block_bounds, hovercraft, trajectory
from lsqfront.models.images import restore_image
from lsqfront.models.signals import moving_average, moving_average_output, smooth
from lsqfront.models.sinograms import rotation_axis
from lsqfront.models.tomography import line_integrals, tomography
from lsqfront.models.trajectory_limits import Limit

__all__ = [
    "Limit",
    "Target",
    "beacons",
    "block_bounds",
    "hovercraft",
    "line_integrals",
    "moving_average",
    "moving_average_output",
    "restore_image",
    "rotation_axis",
    "smooth",
    "tomography",
    "trajectory",
]
