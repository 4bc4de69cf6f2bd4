"""Decode only what the samples need.

Two kinds of packet can be left out without changing a pixel: those that no other frame refers
to, and those after the last needed one of their GOP. Anything unexpected raises
`CannotSkipError`, and the caller decodes the span in full.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import av

from headcam.schemas.videos import Probe, Span
from headcam.video.container import Packet, Reader
from headcam.video.sampling import Sampler

# These decoders look at `skip_frame` anew for every packet.
_SKIPS_BY_PACKET = {"h264", "hevc", "mpeg1video", "mpeg2video"}
# The packets and pictures of a span are held in memory.
_MAX_SPAN_BYTES = 96 << 20
_MAX_SPAN_S = 300


class CannotSkipError(Exception):
    """The stream does not behave as its packets promised."""


@dataclass
class _Gop:
    packets: list[Packet]
    timestamps: list[int]


def can_skip(probe: Probe, span: Span) -> bool:
    # Interlaced streams may have a packet for each field, so packets do not count frames.
    return (
        probe.clock == "exact"
        and not probe.interlaced
        and span.size_bytes <= _MAX_SPAN_BYTES
        and span.end_s - span.start_s <= _MAX_SPAN_S
    )


def decode_samples(
    reader: Reader, probe: Probe, span: Span, sampler: Sampler
) -> Iterator[tuple[int, av.VideoFrame]]:
    packets = reader.packets() if span.start is None else reader.packets_from_keyframe(span.start)
    gops = _read_gops(packets, span)
    wanted = _wanted(gops, probe, span, sampler)
    for run in _runs(gops, wanted):
        for frame in _decode_run(reader, run, wanted):
            if frame.pts in wanted:
                if frame.is_corrupt or frame.interlaced_frame:
                    raise CannotSkipError
                wanted.remove(frame.pts)
                yield frame.pts, frame
    if wanted:
        raise CannotSkipError


def _read_gops(packets: Iterable[Packet], span: Span) -> list[_Gop]:
    """The GOPs of the span, and of the next one the frames that are shown before its keyframe."""
    gops: list[_Gop] = []
    past_end = False
    for packet in packets:
        pts = packet.pts
        if pts is None or (past_end and span.end is not None and pts > span.end):
            break
        if packet.is_keyframe:
            if packet.has_sidedata("new_extradata"):
                raise CannotSkipError  # the decoder has to see this packet, wanted or not
            if gops or span.start in (None, pts):
                gops.append(_Gop([], []))
            past_end = pts == span.end
        if gops:
            if packet.is_corrupt:
                raise CannotSkipError
            gops[-1].packets.append(packet)
            gops[-1].timestamps.append(pts)
    return gops


def _wanted(gops: list[_Gop], probe: Probe, span: Span, sampler: Sampler) -> set[int]:
    start = probe.origin if span.start is None else span.start
    shown = sorted(
        pts
        for gop in gops
        for packet, pts in zip(gop.packets, gop.timestamps, strict=True)
        if start <= pts and (span.end is None or pts < span.end) and not packet.is_discard
    )
    if len(shown) != span.frames:
        raise CannotSkipError
    neighbours = zip([span.before, *shown], shown, [*shown[1:], span.end], strict=False)
    return {pts for before, pts, after in neighbours if sampler.takes(before, pts, after)}


def _runs(gops: list[_Gop], wanted: set[int]) -> list[list[Packet]]:
    """Unbroken runs of packets, each from a keyframe to a wanted packet."""
    runs: list[list[Packet]] = []
    tail: list[Packet] = []
    for gop in gops:
        hits = [place for place, pts in enumerate(gop.timestamps) if pts in wanted]
        leans_on_previous = any(gop.timestamps[place] < gop.timestamps[0] for place in hits)
        needed = hits[-1] + 1 if hits else 0
        if not runs or (tail and not leans_on_previous):
            runs.append([])
        else:
            runs[-1] += tail
        runs[-1] += gop.packets[:needed]
        tail = gop.packets[needed:]
    return [run for run in runs if run]


def _decode_run(reader: Reader, run: list[Packet], wanted: set[int]) -> Iterator[av.VideoFrame]:
    decoder, key_pts = reader.decoder, run[0].pts or 0
    skips = decoder.name in _SKIPS_BY_PACKET
    leading_wanted = min(wanted) < key_pts
    for packet in run:
        if skips:
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        frames, sound = reader.decode(packet)
        # Frames shown before the keyframe may lack their references.
        if not sound and ((packet.pts or 0) >= key_pts or leading_wanted):
            raise CannotSkipError
        yield from frames
    yield from reader.decode(None)[0]
    decoder.flush_buffers()
