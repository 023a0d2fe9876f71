"""Choosing the channel data in a user's file, and reading it one frame at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path

import msgspec
from numpy.typing import ArrayLike

from usct_edge.runtime.channels.beamforming import Beamforming, Channels
from usct_edge.runtime.channels.defaults import beamforming_of, unrecorded_share
from usct_edge.runtime.channels.facts import Facts, require_within_limits, sequence_of
from usct_edge.runtime.channels.forms import plain
from usct_edge.runtime.channels.forms.recording import Arrays, Recording
from usct_edge.runtime.channels.options import NO_OPTIONS, ChannelOptions
from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.readers.arrays import describe, distinct, open_arrays

KIND = "channel data"
MAX_UNRECORDED_SHARE = 0.2
SEE_DOCS = "See docs/channel-files.md."

_warn_once = lru_cache(logging.getLogger(__name__).warning)


class ChannelFrames:
    """The frames of one recording, read on demand as `Channels`. `grid` is that of their images."""

    def __init__(self, path: Path, name: str, recording: Recording, options: ChannelOptions) -> None:
        self.path = path
        self._recording = recording
        label = f"{name} in {path}" if name else str(path)
        like = options.like
        facts = Facts.describing(like.sequence) if like else Facts()
        facts = facts.overridden_by(recording.facts).overridden_by(options.facts)
        if not recording.count:
            raise UsctError(f"{label} holds no frames. Save it again.")
        require_within_limits(recording.shape)
        if like and (recording.shape, recording.is_iq) != (like.sequence.shape, like.sequence.is_iq):
            raise UsctError(f"{label} has frames of {recording.shape}, and not {like.sequence.describe_frame()}.")
        if missing := facts.missing(recording.is_iq):
            raise UsctError(
                f"{label} is channel data, but lacks: {', '.join(missing)}. {recording.gap or 'Save these beside it.'} "
                f"Or write them in a TOML file, and pass that as --sequence. {SEE_DOCS}"
            )
        sequence = sequence_of(facts, recording.shape, recording.is_iq)
        difference = like and sequence.difference_from(like.sequence)
        if like and recording.is_iq and facts.negate_q is not None and bool(facts.negate_q) != like.negate_q:
            difference = "its sign of Q"
        if difference:
            raise UsctError(f"{label} differs in {difference} from the scan that this run's beamformer was made for.")
        self._stated = like or beamforming_of(sequence, options, recording.grid, bool(facts.negate_q))
        if (share := unrecorded_share(self._stated.grid, sequence)) > MAX_UNRECORDED_SHARE:
            _warn_once(f"The samples do not reach {share:.0%} of the grid, which is left black.")
        self._is_sign_known = bool(like) or not recording.is_iq or facts.negate_q is not None
        self.grid = self._stated.grid
        self.image_shape = self._stated.image_shape

    @cached_property
    def beamforming(self) -> Beamforming:
        """The beamformer's settings. Unless the sign of Q is stated, it is found from the focus of a frame."""
        if self._is_sign_known:
            return self._stated
        from usct_edge.runtime.channels.sign import has_wrong_sign  # Importing Numba is slow.

        if not has_wrong_sign(Channels(self._read(index), self._stated) for index in range(len(self))):
            return self._stated
        _warn_once("The channel data comes into focus only when Q is negated, so it is. Its health says q_negated.")
        return msgspec.structs.replace(self._stated, negate_q=True)

    def __len__(self) -> int:
        return self._recording.count

    def __getitem__(self, index: int) -> Channels:
        """Return one frame, (transmit, sample, element). Indices follow the order of acquisition."""
        return Channels(self._read(range(len(self))[index]), self.beamforming)

    def _read(self, index: int) -> ArrayLike:
        with reading(self.path, KIND):
            return self._recording.read(index)


@contextmanager
def open_channels(
    path: str | PathLike[str], key: str | None = None, axes: str | None = None, options: ChannelOptions = NO_OPTIONS
) -> Iterator[ChannelFrames]:
    """Open the channel data in a file.

    `key` names the recording if the file has several. `axes` gives a plain array's axis order, such as
    "sample,element,transmit". `options` holds what the file lacks, and the beamformer's settings.
    """
    with ExitStack() as opened:
        yield channels_in(Path(path), key, axes, options, opened) or _refuse(Path(path))


def channels_in(
    path: Path, key: str | None, axes: str | None, options: ChannelOptions, opened: ExitStack
) -> ChannelFrames | None:
    """Open a file on `opened`, and return its channel data, or None if it has none, or none named `key`."""
    from usct_edge.runtime.channels.forms.registry import FORMS  # A run on IQ need not import them.

    with reading(path, KIND, SEE_DOCS):
        arrays = opened.enter_context(open_arrays(path, with_sequence=True))
        forms = {name: form for form in FORMS.values() for name in form.find(arrays)}
        names = list(forms) or _plain_names(arrays, key, options)
        if key is not None and names != [""]:
            names = [key] if key in names else []
        if not names:
            return None
        if len(names) > 1:
            raise UsctError(f"{path} holds several sets of channel data. Pass --key with one of: {', '.join(names)}.")
        (name,) = names
        if forms and axes:
            raise UsctError(f"The format of {path} defines its axes. Leave out --axes.")
        return ChannelFrames(
            path, name, forms[name].read(arrays, name) if forms else plain.read(arrays, name, axes), options
        )


def _plain_names(arrays: Arrays, key: str | None, options: ChannelOptions) -> list[str]:
    """Return the arrays that are named as channel data. A described sequence lets the user name any other."""
    is_described = bool(options.like or options.facts.stated()) or "sampling_hz" in arrays
    if is_described and key is not None and key in arrays:
        return [key]
    if is_described and len(arrays) == 1:
        return list(arrays)
    return distinct(arrays, plain.find(arrays))


def _refuse(path: Path) -> ChannelFrames:
    with reading(path, KIND), open_arrays(path, with_sequence=True) as arrays:
        raise UsctError(
            f"{path} holds {describe(arrays)}, and no channel data that can be recognised. Name the array channels or "
            f"pass --key, and for a bare array, describe it with --sequence. {SEE_DOCS}"
        )
