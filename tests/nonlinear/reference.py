"""The public nonlinear problems, stated through the public interface."""

import bz2
import gzip
import re
from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

import lsqfront as lf

_GAUSS = "b1*exp(-b2*x) + b3*exp(-(x-b4)**2/b5**2) + b6*exp(-(x-b7)**2/b8**2) - y"
_LANCZOS = "b1*exp(-b2*x) + b3*exp(-b4*x) + b5*exp(-b6*x) - y"
_CUBICS = "(b1 + b2*x + b3*x**2 + b4*x**3) / (1 + b5*x + b6*x**2 + b7*x**3) - y"
NIST = {
    "Bennett5": "b1*(b2+x)**(-1/b3) - y",
    "BoxBOD": "b1*(1-exp(-b2*x)) - y",
    "Chwirut1": "exp(-b1*x)/(b2+b3*x) - y",
    "Chwirut2": "exp(-b1*x)/(b2+b3*x) - y",
    "DanWood": "b1*x**b2 - y",
    "ENSO": "b1 + b2*cos(2*pi*x/12) + b3*sin(2*pi*x/12) + b5*cos(2*pi*x/b4) + b6*sin(2*pi*x/b4)"
    " + b8*cos(2*pi*x/b7) + b9*sin(2*pi*x/b7) - y",
    "Eckerle4": "b1/b2*exp(-0.5*((x-b3)/b2)**2) - y",
    "Gauss1": _GAUSS,
    "Gauss2": _GAUSS,
    "Gauss3": _GAUSS,
    "Hahn1": _CUBICS,
    "Kirby2": "(b1 + b2*x + b3*x**2) / (1 + b4*x + b5*x**2) - y",
    "Lanczos1": _LANCZOS,
    "Lanczos2": _LANCZOS,
    "Lanczos3": _LANCZOS,
    "MGH09": "b1*(x**2 + x*b2) / (x**2 + x*b3 + b4) - y",
    "MGH10": "b1*exp(b2/(x+b3)) - y",
    "MGH17": "b1 + b2*exp(-x*b4) + b3*exp(-x*b5) - y",
    "Misra1a": "b1*(1-exp(-b2*x)) - y",
    "Misra1b": "b1*(1-(1+b2*x/2)**-2) - y",
    "Misra1c": "b1*(1-(1+2*b2*x)**-0.5) - y",
    "Misra1d": "b1*b2*x/(1+b2*x) - y",
    "Nelson": "b1 - b2*x*exp(-b3*x2) - log(y)",
    "Rat42": "b1/(1+exp(b2-b3*x)) - y",
    "Rat43": "b1/(1+exp(b2-b3*x))**(1/b4) - y",
    "Roszman1": "b1 - b2*x - arctan(b3/(x-b4))/pi - y",
    "Thurber": _CUBICS,
}
POSE_GRAPHS = {"intel": 52.35, "CSAIL": 31.70, "manhattan": 6432, "city10000": 638.6}
"""The objectives in the SE-Sync paper (Rosen, Carlone, Bandeira and Leonard), to four digits."""
BUNDLE_COST = 2 * 1.3409e4
"""Where the SciPy Cookbook stops on the Ladybug problem; it reports half the sum of squares."""

POSE_FORMULA = """
    angle = pose[i, 2]
    c, s = cos(angle), sin(angle)
    turn_weight * sin((pose[j, 2] - angle - turn) / 2)
    shift_weight * (pose[j, 0] - pose[i, 0] - c * dx + s * dy)
    shift_weight * (pose[j, 1] - pose[i, 1] - s * dx - c * dy)
"""
BUNDLE_FORMULA = """
    a, b, c = cameras[seen_by, 0], cameras[seen_by, 1], cameras[seen_by, 2]
    x, y, z = points[point, 0], points[point, 1], points[point, 2]
    angle = sqrt(a**2 + b**2 + c**2)
    keep = cos(angle)
    swing = sin(angle) / angle
    along = (1 - keep) * (a*x + b*y + c*z) / angle**2
    depth = keep*z + swing*(a*y - b*x) + along*c + cameras[seen_by, 5]
    p = -(keep*x + swing*(b*z - c*y) + along*a + cameras[seen_by, 3]) / depth
    q = -(keep*y + swing*(c*x - a*z) + along*b + cameras[seen_by, 4]) / depth
    s = p**2 + q**2
    zoom = cameras[seen_by, 6] * (1 + s*(cameras[seen_by, 7] + s*cameras[seen_by, 8]))
    zoom*p - u, zoom*q - v
"""


def nist(data, name):
    """One of NIST's Statistical Reference Datasets, with its formula also as NumPy code."""
    lines = (data / "nist_nonlinear" / f"{name}.dat").read_text().splitlines()
    rows = [line.split("=")[1].split() for line in lines[:60] if re.match(r"\s*b\d+ *=", line)]
    table = np.array(rows, float).T
    names = [f"b{k + 1}" for k in range(len(rows))]
    columns = dict(zip(("y", "x", "x2"), np.loadtxt(lines[60:]).T.copy(), strict=False))
    function = eval(f"lambda {', '.join(names)}: {NIST[name]}", vars(np) | columns)
    return SimpleNamespace(
        starts=table[:2],
        certified=table[2],
        standard_errors=table[3],
        function=lambda b: function(*b),
        formula=lambda start: lf.NonlinearProblem(
            NIST[name], dict(zip(names, start, strict=True)), data=columns
        ),
    )


def pose_graph(data, name):
    """The SE-Sync objective, started from odometry, with the first pose fixed."""
    with gzip.open(data / "pose_graph_2d" / f"{name}.g2o.gz", "rt") as lines:
        edges = np.array([line.split()[1:] for line in lines if line.startswith("EDGE")], float)
    i, j = edges[:, :2].T.astype(int)
    dx, dy, turn, xx, xy, _, yy, _, kappa = edges[:, 2:].T
    odometry = np.flatnonzero(j == i + 1)
    odometry = odometry[np.unique(i[odometry], return_index=True)[1]]
    angles = np.concatenate([[0], np.cumsum(turn[odometry])])
    moves = np.exp(1j * angles[:-1]) * (dx + 1j * dy)[odometry]
    places = np.concatenate([[0], np.cumsum(moves)])
    start = np.column_stack([places.real, places.imag, angles])
    # ‖Rj − Ri Rij‖² = 8 sin²(half the angle between them).
    weights = {"turn_weight": 8 * kappa, "shift_weight": 2 * (xx * yy - xy**2) / (xx + yy)}
    return lf.NonlinearProblem(
        POSE_FORMULA,
        {"pose": start},
        data={"i": i, "j": j, "dx": dx, "dy": dy, "turn": turn}
        | {name: np.sqrt(value) for name, value in weights.items()},
        constraints={"origin": lf.Equality(np.eye(3, start.size))},
    )


def bundle_adjustment(data):
    """The Ladybug problem of Bundle Adjustment in the Large (Agarwal et al., 2010)."""
    with bz2.open(data / "bal" / "problem-49-7776-pre.txt.bz2", "rt") as file:
        numbers = np.array(file.read().split(), float)
    cameras, _, observations = numbers[:3].astype(int)
    table, poses, points = np.split(numbers[3:], [4 * observations, 4 * observations + 9 * cameras])
    seen_by, point, u, v = table.reshape(-1, 4).T
    return lf.NonlinearProblem(
        BUNDLE_FORMULA,
        {"cameras": poses.reshape(-1, 9), "points": points.reshape(-1, 3)},
        data={"seen_by": seen_by, "point": point, "u": u, "v": v},
    )


def pose_cost(problem, x):
    """Σ κ‖Rj − Ri Rij‖² + τ‖tj − ti − Ri tij‖², with rotations as complex numbers."""
    edges, (east, north, angle) = SimpleNamespace(**problem.data), x.reshape(-1, 3).T
    i, j = edges.i.astype(int), edges.j.astype(int)
    place, facing = east + 1j * north, np.exp(1j * angle)
    turning = 2 * abs(facing[j] - facing[i] * np.exp(1j * edges.turn)) ** 2
    shifting = abs(place[j] - place[i] - facing[i] * (edges.dx + 1j * edges.dy)) ** 2
    return edges.turn_weight**2 / 8 @ turning + edges.shift_weight**2 @ shifting


def bundle_cost(problem, x):
    """The squared reprojection error, with SciPy's rotations."""
    seen, split = SimpleNamespace(**problem.data), problem.start["cameras"].size
    camera = x[:split].reshape(-1, 9)[seen.seen_by.astype(int)]
    point = x[split:].reshape(-1, 3)[seen.point.astype(int)]
    moved = Rotation.from_rotvec(camera[:, :3]).apply(point) + camera[:, 3:6]
    flat = -(moved[:, 0] + 1j * moved[:, 1]) / moved[:, 2]
    zoom = camera[:, 6] * (1 + camera[:, 7] * abs(flat) ** 2 + camera[:, 8] * abs(flat) ** 4)
    return np.sum(abs(zoom * flat - seen.u - 1j * seen.v) ** 2)


def digits(x, certified):
    """The correct significant digits of the worst entry."""
    return -np.log10(max(np.abs(x / certified - 1).max(), 1e-16))
