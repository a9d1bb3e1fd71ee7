"""AV1's sequence header, and the start of a frame header, which depends on it (AV1 specification, 5.5 and 5.9)."""

from __future__ import annotations

import functools
from typing import NamedTuple

from sureframe.media.bitstream.base import Bits, IndexUnreliable

KEY = 0
INTER = 1
SWITCH = 3
SELECT = 2
"""SELECT_SCREEN_CONTENT_TOOLS and SELECT_INTEGER_MV: each frame header turns the tool on or off."""


class SequenceHeader(NamedTuple):
    screen_tools: int
    integer_mv: int
    order_hint_bits: int
    most_pixels: int


@functools.lru_cache(maxsize=64)
def parse_sequence_header(payload: bytes) -> SequenceHeader:
    """Raises IndexUnreliable for the rare options that would change how frame headers are laid out."""
    bits = Bits(payload)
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
    if bits.read(5) > 7:  # seq_level_idx
        bits.read(1)  # seq_tier
    if has_delays and bits.read(1):  # initial_display_delay_present_for_this_op
        bits.read(4)  # initial_display_delay_minus_1
    width_bits = bits.read(4) + 1  # frame_width_bits_minus_1
    height_bits = bits.read(4) + 1  # frame_height_bits_minus_1
    width = bits.read(width_bits) + 1  # max_frame_width_minus_1
    height = bits.read(height_bits) + 1  # max_frame_height_minus_1
    if bits.read(1):  # frame_id_numbers_present_flag
        raise IndexUnreliable("frames carry ids, which a decoder checks for gaps")
    has_order_hint = bits.read(8) & 1  # the flags from use_128x128_superblock to enable_order_hint
    if has_order_hint:
        bits.read(2)  # enable_jnt_comp, enable_ref_frame_mvs
    screen_tools = SELECT
    if not bits.read(1):  # seq_choose_screen_content_tools
        screen_tools = bits.read(1)  # seq_force_screen_content_tools
    integer_mv = SELECT
    if screen_tools and not bits.read(1):  # seq_choose_integer_mv
        integer_mv = bits.read(1)  # seq_force_integer_mv
    order_hint_bits = 0
    if has_order_hint:
        order_hint_bits = bits.read(3) + 1  # order_hint_bits_minus_1
    return SequenceHeader(screen_tools, integer_mv, order_hint_bits, width * height)


def skip_to_size_override(bits: Bits, sequence: SequenceHeader) -> None:
    """Read a frame header from disable_cdf_update up to frame_size_override_flag."""
    bits.read(1)  # disable_cdf_update
    screen_tools = sequence.screen_tools
    if screen_tools == SELECT:
        screen_tools = bits.read(1)  # allow_screen_content_tools
    if screen_tools and sequence.integer_mv == SELECT:
        bits.read(1)  # force_integer_mv


@functools.lru_cache(maxsize=4096)
def states_own_size(sequence_header: bytes, head: bytes) -> bool:
    """Whether a frame whose header starts with these two bytes may differ in size from its sequence."""
    bits = Bits(head)
    kind = bits.read(3)  # show_existing_frame, which is 0, and frame_type
    shows = bits.read(1)  # show_frame
    if kind == SWITCH:
        return True
    try:
        sequence = parse_sequence_header(sequence_header)
    except IndexUnreliable:
        return False
    if not shows:
        bits.read(2)  # showable_frame, error_resilient_mode
    elif kind != KEY:
        bits.read(1)  # error_resilient_mode
    skip_to_size_override(bits, sequence)
    return bool(bits.read(1))
