"""Identifying the axes of a user's IQ array. If more than one layout fits, the user must choose."""

from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.a2a.limits import MAX_APERTURES, MAX_TRANSMITS, MIN_APERTURES

Axes = tuple[str, ...]
FRAME, APERTURE, Z, X, PART, UNUSED = NAMES = "frame", "aperture", "z", "x", "part", "1"
USUAL: list[Axes] = [
    (APERTURE, Z, X),
    (Z, X, APERTURE),
    (FRAME, APERTURE, Z, X),
    (FRAME, Z, X, APERTURE),
    (Z, X, APERTURE, FRAME),
    (Z, X, FRAME, APERTURE),
    (Z, X, UNUSED, APERTURE, FRAME),
]
COMPOUNDED = (
    "A2A learns from the differences between transmits, so it needs the IQ of "
    f"{MIN_APERTURES} or more sub-apertures before they are summed, or else channel data (--channels-like for a stream)"
)
CHANNEL_DATA = "Open it with open_channels, as docs/channel-files.md describes"


def most_transmits(height: int, width: int) -> int:
    """Return the most images that a frame may have. Past MAX_APERTURES, their axis must be the shortest."""
    return max(MAX_APERTURES, min(MAX_TRANSMITS, height - 1, width - 1))


def parse_axes(text: str, shape: tuple[int, ...], paired: bool, label: str) -> Axes:
    """Parse the text of --axes, check it against the array's shape, and return the axis names.

    `paired` says whether I and Q lie along their own axis. `label` names the array in error messages.
    """
    axes = tuple(name.strip().lower() for name in text.split(","))
    if set(shape[len(axes) :]) == {1}:
        axes += (UNUSED,) * (len(shape) - len(axes))
    named = [name for name in axes if name != UNUSED]
    if not {APERTURE, Z, X} <= set(named) <= set(NAMES) or len(set(named)) < len(named) or len(axes) != len(shape):
        raise UsctError(
            f"--axes {text} does not describe {label}, of shape {shape}. Name each axis in order, with commas between: "
            f"{APERTURE}, {Z} and {X}, and where there is one, {FRAME}, {PART} (I, then Q) or {UNUSED} (of length 1)."
        )
    if paired != (PART in axes):
        remedy = f"Name the axis that holds I and Q as {PART}" if paired else f"Leave out {PART}"
        raise UsctError(f"{label} is {'real' if paired else 'complex'}, unlike --axes {text}. {remedy}.")
    for name, size in zip(axes, shape, strict=True):
        if size != {PART: 2, UNUSED: 1}.get(name, size):
            raise UsctError(f"--axes {text} calls an axis of length {size} in {label} {name}. Check their order.")
    return axes


def infer_axes(shape: tuple[int, ...], paired: bool, label: str) -> Axes:
    """Return the axis names of the only usual layout that fits the shape. Raise UsctError if none or several fit.

    `paired` says whether I and Q lie along their own axis, which must be the last. `label` names the array in errors.
    Trailing axes of length 1 are ignored, unless a layout of sub-apertures fits with them.
    """
    if len(shape) > 3 and shape[-1] == 1 and (paired or not _has_apertures(shape)):
        return (*infer_axes(shape[:-1], paired, label), UNUSED)
    if paired and shape[-2:] == (1, 2) and not _has_apertures(shape[:-1]):
        return (*infer_axes((*shape[:-2], 2), paired, label)[:-1], UNUSED, PART)
    if paired and shape[-1:] != (2,):
        raise UsctError(
            f"{label} is real, of shape {shape}. An envelope, a B-mode image or RF will not do: A2A needs IQ, with its "
            f"phase. Save it as complex values, or as arrays named I and Q, or name the axis that holds the two with "
            f"--axes, such as {APERTURE},{PART},{Z},{X}."
        )
    sizes = shape[:-1] if paired else shape
    layouts = _layouts(sizes)
    to_group = [
        layout for layout in layouts if MAX_APERTURES < layout[APERTURE] <= most_transmits(layout[Z], layout[X])
    ]
    layouts = [layout for layout in layouts if layout[APERTURE] <= MAX_APERTURES]
    # (H, W, N, 1) is one frame, as MATLAB keeps frames last.
    layouts = [layout for layout in layouts if tuple(layout) != (Z, X, FRAME, APERTURE) or layout[APERTURE] > 1]
    layouts = [layout for layout in layouts if min(layout[Z], layout[X]) > MAX_APERTURES] or layouts
    if len(layouts) != 1:
        layouts += to_group
    choices = [(*layout, PART) if paired else tuple(layout) for layout in layouts]
    if len(sizes) < 3:
        raise UsctError(f"{label} is one image, of shape {shape}, so it is already compounded. {COMPOUNDED}.")
    if not choices:
        raise UsctError(
            f"{label} has the shape {shape}, with no short axis of {MIN_APERTURES} to {MAX_TRANSMITS} sub-apertures in "
            f"a usual place. If these are compounded frames: {COMPOUNDED}. For another order, pass --axes, such as "
            f"{Z},{APERTURE},{X}."
        )
    if len(choices) > 1:
        options = " or ".join(
            f"--axes {','.join(axes)} ({layout.get(FRAME, 1)} frames of "
            f"{layout[APERTURE]} sub-apertures, {layout[Z]} x {layout[X]})"
            for axes, layout in zip(choices, layouts, strict=True)
        )
        raise UsctError(f"{label} has the shape {shape}, which can be read in more than one way. Pass {options}.")
    return choices[0]


def _layouts(sizes: tuple[int, ...]) -> list[dict[str, int]]:
    """Return the size of each named axis, for every usual layout that has this number of axes."""
    layouts = [dict(zip(axes, sizes, strict=True)) for axes in USUAL if len(axes) == len(sizes)]
    return [layout for layout in layouts if layout.get(UNUSED, 1) == 1]


def _has_apertures(sizes: tuple[int, ...]) -> bool:
    """Return whether a usual layout makes these sizes several sub-apertures of an image."""
    return any(
        MIN_APERTURES <= layout[APERTURE] <= MAX_APERTURES and min(layout[Z], layout[X]) > 1
        for layout in _layouts(sizes)
    )
