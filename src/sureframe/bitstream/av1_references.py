"""Which of AV1's eight reference slots each frame reads and refreshes (AV1 specification, 5.5 and 5.9)."""

from __future__ import annotations

from typing import NamedTuple

from sureframe.bitstream.av1 import FRAME, FRAME_HEADER, SEQUENCE, obus
from sureframe.bitstream.base import Bits, CodedFrame, IndexUnreliable

_KEY, _INTER = 0, 1
_SELECT = 2
"""SELECT_SCREEN_CONTENT_TOOLS and SELECT_INTEGER_MV: each frame header turns the tool on or off."""
_SLOTS = frozenset(range(8))


class _SequenceHeader(NamedTuple):
    screen_tools: int
    integer_mv: int
    order_hint_bits: int


def _parse_sequence_header(bits: Bits) -> _SequenceHeader:
    if bits.read(5) & 3:  # seq_profile, still_picture, reduced_still_picture_header
        raise IndexUnreliable("the stream is a still picture")
    if bits.read(1):  # timing_info_present_flag
        bits.read(64)  # num_units_in_display_tick, time_scale
        if bits.read(1):  # equal_picture_interval
            bits.read_ue()  # num_ticks_per_picture_minus_1
        if bits.read(1):  # decoder_model_info_present_flag
            raise IndexUnreliable("the stream has a decoder model")
    has_delays = bits.read(1)  # initial_display_delay_present_flag
    if bits.read(5 + 12):  # operating_points_cnt_minus_1, operating_point_idc
        raise IndexUnreliable("the stream has layers")
    bits.read(bits.read(5) > 7)  # seq_level_idx, seq_tier
    # initial_display_delay_present_for_this_op, initial_display_delay_minus_1
    bits.read(4 * bits.read(has_delays))
    # frame_width_bits_minus_1, frame_height_bits_minus_1, max_frame_width_minus_1, max_frame_height_minus_1
    bits.read(bits.read(4) + bits.read(4) + 2)
    if bits.read(1):  # frame_id_numbers_present_flag
        raise IndexUnreliable("frames carry ids, which a decoder checks for gaps")
    has_order_hint = bits.read(8) & 1  # the flags from use_128x128_superblock to enable_order_hint
    bits.read(2 * has_order_hint)  # enable_jnt_comp, enable_ref_frame_mvs
    # seq_choose_screen_content_tools, seq_force_screen_content_tools
    screen_tools = _SELECT if bits.read(1) else bits.read(1)
    # seq_choose_integer_mv, seq_force_integer_mv
    integer_mv = _SELECT if not screen_tools or bits.read(1) else bits.read(1)
    order_hint_bits = bits.read(3) + 1 if has_order_hint else 0  # order_hint_bits_minus_1
    return _SequenceHeader(screen_tools, integer_mv, order_hint_bits)


class Av1References:
    """Finds each frame's slots, which hold all that it inherits: pixels, CDFs, motion vectors and film grain."""

    dpb = _SLOTS

    def __init__(self, extradata: bytes) -> None:
        self._sequence: _SequenceHeader | None = None

    def coded_frames(self, data: bytes) -> list[CodedFrame]:
        frames: list[CodedFrame] = []
        previous_end = 0
        for kind, start, end in obus(data):
            if kind == SEQUENCE:
                self._sequence = _parse_sequence_header(Bits(data[start:end]))
            elif kind in (FRAME_HEADER, FRAME):
                frames.append(
                    self._parse_frame_header(Bits(data[start : start + 8]), previous_end if frames else 0)
                )
            previous_end = end
        return frames

    def _parse_frame_header(self, bits: Bits, start: int) -> CodedFrame:
        if self._sequence is None:
            raise IndexUnreliable("a frame comes before its sequence header")
        if bits.read(1):  # show_existing_frame
            return CodedFrame({bits.read(3)}, set(), start=start)  # frame_to_show_map_idx
        kind, shows = bits.read(2), bool(bits.read(1))  # frame_type, show_frame
        if kind == _KEY and shows:
            return CodedFrame(set(), _SLOTS, essential=True, start=start)
        if (
            bits.read(1 if shows else 2) & 1 or kind != _INTER
        ):  # showable_frame if hidden, error_resilient_mode
            raise IndexUnreliable("a frame may reset slots that it doesn't name")
        screen_tools, integer_mv, order_hint_bits = self._sequence
        bits.read(1)  # disable_cdf_update
        if bits.read(1) if screen_tools == _SELECT else screen_tools:  # allow_screen_content_tools
            bits.read(integer_mv == _SELECT)  # force_integer_mv
        # frame_size_override_flag, order_hint, primary_ref_frame, refresh_frame_flags
        refreshed = bits.read(1 + order_hint_bits + 3 + 8)
        writes = {slot for slot in _SLOTS if refreshed >> slot & 1}
        if order_hint_bits and bits.read(1):  # frame_refs_short_signaling: depends on every slot's order hint
            return CodedFrame(_SLOTS, writes, shows, start=start)
        named = bits.read(21)  # ref_frame_idx, seven times
        return CodedFrame({named >> shift & 7 for shift in range(0, 21, 3)}, writes, shows, start=start)
