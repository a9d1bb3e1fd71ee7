"""H.264 headers (ITU-T H.264, 7.3)."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    NON_REFERENCE,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    IndexUnreliable,
)
from sureframe.media.bitstream.nal import (
    INERT_SEI,
    RECOVERY_POINT,
    Coding,
    NalParser,
    has_stop_bit,
    sei_messages,
    sized_units,
    unescaped,
)

_SLICE = 1
_IDR = 5
_SEI = 6
_SPS = 7
_PPS = 8
_DELIMITER = 9
_FILLER = 12
_B_SLICE = 1
_I_SLICE = 2
_PICTURE_TIMING = 1
_TWO_FIELDS = (3, 4)
_HEAD_BYTES = 8
_PREFIX_BITS = 8 + 9
"""The NAL unit header, then room for the usual first_mb_in_slice, slice_type and pic_parameter_set_id."""
_AFTER_PREFIX = 8 * _HEAD_BYTES - _PREFIX_BITS
_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244})


class _Vui(NamedTuple):
    colours: tuple[int, ...] = ()
    """The range and the colour description, as far as they are given."""
    bits_before_pic_struct: int | None = None
    """In a picture timing message. None if those messages have no pic_struct."""
    reorder: int | None = None
    """max_num_reorder_frames."""


class _Sps(NamedTuple):
    plane_bits: int
    frame_num_bits: int
    allows_gaps: bool
    poc_type: int
    poc_bits: int
    frames_only: bool
    size: tuple[int, ...]
    references: int
    is_mbaff: bool
    vui: _Vui
    is_monochrome: bool


class _CachedSlice(NamedTuple):
    """A parsed slice header, valid for all slices with the same prefix until a parameter set arrives."""

    flags: int
    bits_after_poc: int
    poc_bits: int
    parameter_sets_at: int


def _skip_scaling_list(bits: Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.read_ue()  # delta_scale
        # In se(v), the odd codes are the positive numbers.
        if code & 1:
            scale += (code + 1) // 2
        else:
            scale -= code // 2
        scale %= 256
        if scale == 0:
            return


@functools.lru_cache(maxsize=64)
def _parse_sps(payload: bytes) -> tuple[int, _Sps]:
    bits = Bits(payload)
    profile = bits.read(24) >> 16  # profile_idc, then the constraint_set flags and level_idc
    sps_id = bits.read_ue()
    plane_bits = 0
    chroma = 1
    if profile in _HIGH_PROFILES:
        chroma = bits.read_ue()  # chroma_format_idc
        if chroma == 3:
            plane_bits = 2 * bits.read(1)  # separate_colour_plane_flag
        bits.read_ue()  # bit_depth_luma_minus8
        bits.read_ue()  # bit_depth_chroma_minus8
        bits.read(1)  # qpprime_y_zero_transform_bypass_flag
        if bits.read(1):  # seq_scaling_matrix_present_flag
            matrices = 12 if chroma == 3 else 8
            for matrix in range(matrices):
                if bits.read(1):  # seq_scaling_list_present_flag
                    length = 16 if matrix < 6 else 64
                    _skip_scaling_list(bits, length)
    frame_num_bits = bits.read_ue() + 4  # log2_max_frame_num_minus4
    poc_type = bits.read_ue()  # pic_order_cnt_type
    poc_bits = 0
    if poc_type == 0:
        poc_bits = bits.read_ue() + 4  # log2_max_pic_order_cnt_lsb_minus4
    if poc_type == 1:
        bits.read(1)  # delta_pic_order_always_zero_flag
        bits.read_ue()  # offset_for_non_ref_pic
        bits.read_ue()  # offset_for_top_to_bottom_field
        for _ in range(bits.read_ue()):  # num_ref_frames_in_pic_order_cnt_cycle
            bits.read_ue()  # offset_for_ref_frame
    references = bits.read_ue()  # max_num_ref_frames
    allows_gaps = bool(bits.read(1))  # gaps_in_frame_num_value_allowed_flag
    size = [bits.read_ue(), bits.read_ue()]  # pic_width_in_mbs_minus1, pic_height_in_map_units_minus1
    frames_only = bool(bits.read(1))  # frame_mbs_only_flag
    is_mbaff = False
    if not frames_only:
        is_mbaff = bool(bits.read(1))  # mb_adaptive_frame_field_flag
    bits.read(1)  # direct_8x8_inference_flag
    if bits.read(1):  # frame_cropping_flag
        size += [bits.read_ue() for _ in range(4)]  # the four frame_crop offsets
    else:
        size += [0] * 4
    return sps_id, _Sps(
        plane_bits,
        frame_num_bits,
        allows_gaps,
        poc_type,
        poc_bits,
        frames_only,
        tuple(size),
        references,
        is_mbaff,
        _parse_vui(bits),
        is_monochrome=chroma == 0,
    )


def _parse_vui(bits: Bits) -> _Vui:
    """Parse vui_parameters() (E.1.1), as far as it goes."""
    vui = _Vui()
    with contextlib.suppress(BitstreamError):
        if not bits.read(1):  # vui_parameters_present_flag
            return vui
        if bits.read(1) and bits.read(8) == 255:  # aspect_ratio_info_present_flag, aspect_ratio_idc
            bits.read(32)  # sar_width, sar_height
        if bits.read(1):  # overscan_info_present_flag
            bits.read(1)  # overscan_appropriate_flag
        if bits.read(1):  # video_signal_type_present_flag
            signal = bits.read(5) & 3  # video_format, video_full_range_flag, colour_description_present_flag
            colours = 0
            if signal & 1:
                colours = bits.read(24)  # colour_primaries, transfer_characteristics, matrix_coefficients
            vui = _Vui((signal, colours))
        if bits.read(1):  # chroma_loc_info_present_flag
            bits.read_ue()  # chroma_sample_loc_type_top_field
            bits.read_ue()  # chroma_sample_loc_type_bottom_field
        if bits.read(1):  # timing_info_present_flag
            bits.read(65)  # num_units_in_tick, time_scale, fixed_frame_rate_flag
        delay_bits = 0
        for _ in ("nal", "vcl"):
            if bits.read(1):  # hrd_parameters_present_flag
                count = bits.read_ue() + 1  # cpb_cnt_minus1
                bits.read(8)  # bit_rate_scale, cpb_size_scale
                for _ in range(count):
                    bits.read_ue()  # bit_rate_value_minus1
                    bits.read_ue()  # cpb_size_value_minus1
                    bits.read(1)  # cbr_flag
                lengths = bits.read(20)  # Of the initial delay, two other delays, and time_offset.
                delay_bits = (lengths >> 10 & 31) + (lengths >> 5 & 31) + 2
        if delay_bits:
            bits.read(1)  # low_delay_hrd_flag
        if bits.read(1):  # pic_struct_present_flag
            vui = vui._replace(bits_before_pic_struct=delay_bits)
        if bits.read(1):  # bitstream_restriction_flag
            bits.read(1)  # motion_vectors_over_pic_boundaries_flag
            # max_bytes_per_pic_denom, max_bits_per_mb_denom, and log2_max_mv_length across and down come first.
            return vui._replace(reorder=[bits.read_ue() for _ in range(5)][-1])
    return vui


def _is_filler(unit: bytes) -> bool:
    """Whether an undamaged packet with no picture may hold this NAL unit."""
    kind = unit[0] & 31
    if unit[0] & 128:  # forbidden_zero_bit
        return False
    if kind in (_SEI, _FILLER):
        return has_stop_bit(unit)
    if _DELIMITER <= kind < _FILLER:
        return len(unit.rstrip(b"\0")) <= 2
    # Parameter sets, auxiliary pictures, SVC and MVC extensions, and unspecified types.
    return kind in (_SPS, _PPS, 13, 14, 15, 19, 20, 21) or kind >= 24


class H264(NalParser):
    def __init__(self, extradata: bytes) -> None:
        self._sps_by_id: dict[int, _Sps] = {}
        self._sps_id_of_pps: dict[int, int] = {}
        self._slice_cache: dict[int, _CachedSlice] = {}
        self._first_sps: _Sps | None = None
        self._latest_sps: _Sps | None = None
        self._last_reference: tuple[int, int] | None = None
        """Its ordinal and frame_num."""
        super().__init__(extradata)

    def coding(self) -> Coding:
        sps = self._first_sps
        assert sps is not None
        columns, rows, left, right, top, bottom = sps.size
        fields = 1 if sps.frames_only else 2
        crop = 2 * left, 2 * right, 2 * fields * top, 2 * fields * bottom
        return Coding(
            (16 * fields * (rows + 1), 16 * (columns + 1)),
            crop,
            sps.references,
            sps.vui.reorder,
        )

    def is_sequence_header(self, unit: bytes) -> bool:
        return unit[0] & 31 == _SPS

    def is_monochrome(self, sps_unit: bytes) -> bool:
        return _parse_sps(unescaped(sps_unit[1:1024]))[1].is_monochrome

    def is_parameter_set(self, unit: bytes) -> bool:
        return unit[0] & 31 in (_SPS, _PPS)

    def _parse_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        sps_units, at = sized_units(extradata, 6, extradata[5] & 31)
        pps_units, _ = sized_units(extradata, at + 1, extradata[at])
        return (extradata[4] & 3) + 1, sps_units + pps_units

    def _parse_parameter_set(self, unit: bytes) -> None:
        kind = unit[0] & 31
        payload = unescaped(unit[1:1024])
        self._slice_cache.clear()
        if kind == _SPS:
            set_id, sps = _parse_sps(payload)
            self._sps_by_id[set_id] = sps
            self._store_parameter_set((kind, set_id), unit[1:])
        elif kind == _PPS:
            bits = Bits(payload)
            set_id = bits.read_ue()  # pic_parameter_set_id
            self._sps_id_of_pps[set_id] = bits.read_ue()  # seq_parameter_set_id
            self._store_parameter_set((kind, set_id), unit[1:])

    def _read(self, data: bytes) -> tuple[int, int]:
        start = self._length_size
        is_one_unit = start and start + int.from_bytes(data[:start]) == len(data)
        if is_one_unit:
            picture = self._cached_slice(unescaped(data[start : start + 16]))
            if picture is not None:
                return picture
        picture = None
        timing = b""
        flag_mask = ~0
        recovers = False
        is_exact = True
        units = self._nal_units(data)
        for start, end in units:
            kind = data[start] & 31
            if kind in (_SLICE, _IDR):
                if data[start + 1] & 128:  # first_mb_in_slice is 0, so a picture starts here.
                    if picture is not None:
                        raise IndexUnreliable("a packet holds two pictures")
                    head = unescaped(data[start : start + 16])
                    cached = None
                    if not recovers:
                        cached = self._cached_slice(head)
                    picture = cached or self._parse_slice(head, recovers)
            elif kind == _SEI:
                for message, body in sei_messages(data[start + 1 : end]):
                    # recovery_frame_cnt is 0. Intra refresh sends larger counts.
                    if message == RECOVERY_POINT and body[:1] >= b"\x80":
                        recovers = True
                        is_exact = bool(body[0] & 64)  # exact_match_flag
                    if message == _PICTURE_TIMING:
                        timing = body
                    elif message not in INERT_SEI:
                        flag_mask = ~NON_REFERENCE
            elif kind not in (_DELIMITER, _FILLER):
                self._parse_parameter_set(data[start:end])
                flag_mask = ~NON_REFERENCE
        if picture is None:
            if not all(_is_filler(data[start:end]) for start, end in units):
                raise BitstreamError("a packet holds neither a picture nor filler")
            raise IndexUnreliable("a packet holds no picture")
        if not is_exact and picture[0] == RANDOM_ACCESS:
            raise IndexUnreliable("a keyframe says that decoding from it is only approximate")
        if timing:
            self._note_timing(timing)
        return picture[0] & flag_mask, picture[1]

    def _note_timing(self, message: bytes) -> None:
        """FFmpeg flags a two-field frame picture as interlaced if it flagged the one before, as in soft telecine."""
        sps = self._latest_sps
        if sps is None or sps.is_mbaff:
            return
        skip = sps.vui.bits_before_pic_struct
        if skip is None:
            return
        pic_struct = int.from_bytes(message[:9].ljust(9, b"\0")) >> 68 - skip & 15
        inherits = pic_struct in _TWO_FIELDS
        if inherits:
            self.inherits_tags = True
        self._note_tags("picture structure", inherits)

    def _note_frame_num(self, sps: _Sps, frame_num: int, *, is_reference: bool, is_idr: bool) -> None:
        """frame_num counts the reference pictures since an IDR picture."""
        assert self.skips is not None
        if self._last_reference is not None and not is_idr and not sps.allows_gaps:
            ordinal, earlier = self._last_reference
            if (frame_num - earlier) % (1 << sps.frame_num_bits) > 1:
                self.skips.append(ordinal + 1)
        if is_reference:
            self._last_reference = self.count, frame_num

    def _cached_slice(self, head: bytes) -> tuple[int, int] | None:
        """A fast ``_parse_slice`` for a slice with an earlier one's prefix. None for other NAL units."""
        value = int.from_bytes(head[:_HEAD_BYTES])
        cached = None
        if len(head) >= _HEAD_BYTES:
            cached = self._slice_cache.get(value >> _AFTER_PREFIX)
        if cached is None:
            return None
        flags, after, width, self.parameter_sets_at = cached
        return flags, self._extend_poc(value >> after & (1 << width) - 1, width, anchors=not flags)

    def _parse_slice(self, head: bytes, recovers: bool) -> tuple[int, int]:
        """The flags and display order of a picture, from the first bytes of its first slice."""
        header = head[0]
        bits = Bits(head[1:])
        bits.read(1)  # first_mb_in_slice, known to be 0
        slice_type = bits.read_ue() % 5
        pps_id = bits.read_ue()  # pic_parameter_set_id
        fits_prefix = len(head) >= _HEAD_BYTES and 8 * len(head) - bits.left <= _PREFIX_BITS
        sps_id = self._sps_id_of_pps[pps_id]
        sps = self._sps_by_id[sps_id]
        self._note_active_sets((_SPS, sps_id), (_PPS, pps_id))
        self.sizes.add(sps.size)
        self._first_sps = self._first_sps or sps
        self._latest_sps = sps
        self._note_tags("colour description", sps.vui.colours)
        bits.read(sps.plane_bits)  # colour_plane_id
        frame_num = bits.read(sps.frame_num_bits)
        if not sps.frames_only and bits.read(1):  # field_pic_flag
            raise IndexUnreliable("pictures are coded as separate fields")
        is_reference = bool(header & 0x60)  # nal_ref_idc
        if self.skips is not None:
            fits_prefix = False  # A cached slice's frame_num is not read.
            self._note_frame_num(sps, frame_num, is_reference=is_reference, is_idr=header & 31 == _IDR)
        if header & 31 == _IDR:
            bits.read_ue()  # idr_pic_id
            self._restart_poc()
            flags = RANDOM_ACCESS | CLOSED_GOP
        elif recovers and slice_type == _I_SLICE and is_reference:
            flags = RANDOM_ACCESS
        else:
            flags = 0 if is_reference else NON_REFERENCE
        if sps.poc_type == 0:
            width = sps.poc_bits
            order = self._extend_poc(bits.read(width), width, anchors=is_reference)  # pic_order_cnt_lsb
            after = bits.left - 8 * (len(head) - _HEAD_BYTES)
            if fits_prefix and sps.frames_only and not (flags & RANDOM_ACCESS or recovers) and after >= 0:
                prefix = int.from_bytes(head[:_HEAD_BYTES]) >> _AFTER_PREFIX
                self._slice_cache[prefix] = _CachedSlice(flags, after, width, self.parameter_sets_at)
            return flags, order
        if sps.poc_type == 1 and slice_type == _B_SLICE:
            raise IndexUnreliable("the display order of the B-frames is only implied")
        return flags, self._poc_base + self.count
