"""HEVC headers (ITU-T H.265, 7.3)."""

from __future__ import annotations

import copy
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
    Coding,
    NalParser,
    has_stop_bit,
    sei_messages,
    sized_units,
    unescaped,
)

# nal_unit_type values (table 7-1). Leading pictures are RADL and RASL. IRAP pictures are BLA, IDR and CRA.
_LEADING = range(6, 10)
_RASL = (8, 9)
_IRAP = range(16, 22)
_IDR = (19, 20)
_CRA = 21
_VPS = 32
_SPS = 33
_PPS = 34
_SEQUENCE_ENDS = (36, 37)
_FILLER = 38
_SEI = (39, 40)


class Sps(NamedTuple):
    top_layer: int
    plane_bits: int
    poc_bits: int
    size: tuple[int, ...]
    rest: Bits
    """The rest of the SPS, after log2_max_pic_order_cnt_lsb_minus4."""


class _Pps(NamedTuple):
    sps_id: int
    has_output_flag: bool
    extra_bits: int


def _parse_sps(bits: Bits) -> tuple[int, Sps]:
    # sps_video_parameter_set_id, sps_max_sub_layers_minus1, sps_temporal_id_nesting_flag
    top_layer = bits.read(8) >> 1 & 7
    bits.read(96)  # profile_tier_level(), from general_profile_space to general_level_idc
    if top_layer:
        # sub_layer_profile_present_flag and sub_layer_level_present_flag, padded to eight pairs
        present = [(bits.read(1), bits.read(1)) for _ in range(8)][:top_layer]
        bits.read(sum(88 * profile + 8 * level for profile, level in present))
    sps_id = bits.read_ue()
    chroma = bits.read_ue()  # chroma_format_idc
    plane_bits = 0
    if chroma == 3:
        plane_bits = 2 * bits.read(1)  # separate_colour_plane_flag
    size = [bits.read_ue(), bits.read_ue()]  # pic_width_in_luma_samples, pic_height_in_luma_samples
    if bits.read(1):  # conformance_window_flag
        size += [bits.read_ue() for _ in range(4)]  # the four conf_win offsets
    else:
        size += [0] * 4
    bits.read_ue()  # bit_depth_luma_minus8
    bits.read_ue()  # bit_depth_chroma_minus8
    poc_bits = bits.read_ue() + 4  # log2_max_pic_order_cnt_lsb_minus4
    return sps_id, Sps(top_layer, plane_bits, poc_bits, tuple(size), bits)


def _is_filler(unit: bytes) -> bool:
    """Whether an undamaged packet with no picture may hold this NAL unit."""
    kind = unit[0] >> 1
    if unit[0] & 129 or unit[1] >> 3:  # forbidden_zero_bit, nuh_layer_id
        return False
    if kind in (*_SEI, _FILLER):
        return has_stop_bit(unit)
    if _PPS < kind < _FILLER:
        return len(unit.rstrip(b"\0")) <= 3
    # Parameter sets, and unspecified types.
    return _VPS <= kind <= _PPS or kind >= 48


class Hevc(NalParser):
    header_bytes = 16
    header: tuple[Bits, Sps]
    """The latest picture's first slice header, read up to and including its POC, and its SPS."""

    def __init__(self, extradata: bytes) -> None:
        self._sps_by_id: dict[int, Sps] = {}
        self._pps_by_id: dict[int, _Pps] = {}
        self.has_layers = False
        self.sets_state = False
        """Whether the latest packet holds more than a picture, such as parameter sets."""
        self._sequence_ended = False
        self._after_bla = False
        super().__init__(extradata)

    @property
    def parameter_sets(self) -> list[bytes]:
        """The NAL units of the sets now in force, each after those that it refers to."""
        return [unit for _, (unit, _) in sorted(self._parameter_sets.items())]

    def coding(self) -> Coding:
        sps = self.header[1]
        width, height, left, right, top, bottom = sps.size
        bits = copy.copy(sps.rest)
        layers = 1
        if bits.read(1):  # sps_sub_layer_ordering_info_present_flag
            layers = sps.top_layer + 1
        # sps_max_dec_pic_buffering_minus1, sps_max_num_reorder_pics and sps_max_latency_increase_plus1 for each layer
        ordering = [bits.read_ue() for _ in range(3 * layers)]
        return Coding((height, width), (2 * left, 2 * right, 2 * top, 2 * bottom), ordering[-3])

    def is_sequence_header(self, unit: bytes) -> bool:
        return self.is_parameter_set(unit) and unit[0] >> 1 != _PPS

    def is_parameter_set(self, unit: bytes) -> bool:
        return _VPS <= unit[0] >> 1 <= _PPS and not (unit[0] & 1 or unit[1] >> 3)  # nuh_layer_id is 0

    def _parse_record(self, extradata: bytes) -> tuple[int, list[bytes]]:
        units = []
        at = 23
        for _ in range(extradata[22]):
            group, at = sized_units(extradata, at + 3, int.from_bytes(extradata[at + 1 : at + 3]))
            units += group
        return (extradata[21] & 3) + 1, units

    def _parse_parameter_set(self, unit: bytes) -> None:
        if unit[0] & 1 or unit[1] >> 3:  # nuh_layer_id
            return
        kind = unit[0] >> 1
        bits = Bits(unescaped(unit[2:256]))
        if kind == _VPS:
            self._store_parameter_set((kind, bits.read(4)), unit)  # vps_video_parameter_set_id
        elif kind == _SPS:
            set_id, sps = _parse_sps(bits)
            self._sps_by_id[set_id] = sps
            self._store_parameter_set((kind, set_id), unit)
        elif kind == _PPS:
            set_id = bits.read_ue()  # pps_pic_parameter_set_id
            # pps_seq_parameter_set_id, dependent_slice_segments_enabled_flag, output_flag_present_flag,
            # num_extra_slice_header_bits
            self._pps_by_id[set_id] = _Pps(bits.read_ue(), bool(bits.read(2) & 1), bits.read(3))
            self._store_parameter_set((kind, set_id), unit)

    def _read(self, data: bytes) -> tuple[int, int]:
        picture: tuple[int, int] | None = None
        self.sets_state = False
        units = self._nal_units(data)
        for start, end in units:
            kind = data[start] >> 1
            if data[start] & 1 or data[start + 1] >> 3:
                self.has_layers = True  # Another view or an alpha layer. Only the base layer is shown.
            elif kind < _VPS:
                if data[start + 2] & 128:  # first_slice_segment_in_pic_flag
                    if picture is not None:
                        raise IndexUnreliable("a packet holds two pictures")
                    bits = Bits(unescaped(data[start + 2 : start + self.header_bytes]))
                    picture = self._parse_slice(kind, (data[start + 1] & 7) - 1, bits)
            elif kind <= _PPS:
                self._parse_parameter_set(data[start:end])
                self.sets_state = True
            elif kind in _SEQUENCE_ENDS:
                self._sequence_ended = True
            elif kind in _SEI and any(sei not in INERT_SEI for sei, _ in sei_messages(data[start + 2 : end])):
                self.sets_state = True
        if picture is None:
            if not all(_is_filler(data[start:end]) for start, end in units):
                raise BitstreamError("a packet holds neither a picture nor filler")
            raise IndexUnreliable("a packet holds no picture")
        return picture[0] & ~(NON_REFERENCE * self.sets_state), picture[1]

    def _parse_slice(self, kind: int, layer: int, bits: Bits) -> tuple[int, int]:
        """The flags and display order of a picture, from its first slice header. ``layer`` is its TemporalId."""
        if self._sequence_ended:
            raise IndexUnreliable("pictures follow the end of a sequence, where a decoder may drop some")
        if kind in _RASL and self._after_bla:
            raise IndexUnreliable("pictures refer across a splice")
        bits.read(1)  # first_slice_segment_in_pic_flag
        flags = 0
        drops_earlier = False
        if kind in _IRAP:
            # no_output_of_prior_pics_flag
            drops_earlier = bool(bits.read(1)) and kind != _CRA and self.count > 0
            if kind in _IDR:
                flags = RANDOM_ACCESS | CLOSED_GOP
            else:
                flags = RANDOM_ACCESS
            self._after_bla = kind < _IDR[0]
            if kind != _CRA:
                self._restart_poc()
        elif kind > _LEADING[-1]:
            raise BitstreamError("a picture is of a reserved type")
        pps_id = bits.read_ue()  # slice_pic_parameter_set_id
        pps = self._pps_by_id[pps_id]
        sps = self._sps_by_id[pps.sps_id]
        self._note_active_sets((_SPS, pps.sps_id), (_PPS, pps_id))
        self.sizes.add(sps.size)
        bits.read(pps.extra_bits)  # slice_reserved_flag
        bits.read_ue()  # slice_type
        if drops_earlier:  # Checked late, so that a junk header with this flag set is reported as damage.
            raise IndexUnreliable("a keyframe tells the decoder to drop earlier pictures")
        if pps.has_output_flag and not bits.read(1):  # pic_output_flag
            raise IndexUnreliable("a picture is marked as not for output")
        bits.read(sps.plane_bits)  # colour_plane_id
        self.header = bits, sps
        # A sub-layer non-reference picture may still be a reference for a higher temporal sub-layer.
        unused_in_layer = kind < _IRAP[0] and kind % 2 == 0
        if unused_in_layer and layer == sps.top_layer:
            flags = NON_REFERENCE
        anchors = layer == 0 and not unused_in_layer and kind not in _LEADING
        width = 0 if kind in _IDR else sps.poc_bits
        return flags, self._extend_poc(bits.read(width), width, anchors=anchors)  # slice_pic_order_cnt_lsb
