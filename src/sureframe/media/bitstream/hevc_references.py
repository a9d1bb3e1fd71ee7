"""HEVC's reference picture sets (RPS; ITU-T H.265, 7.3.7 and 8.3).

Some phones mark every picture as a reference, even pictures that are in no later picture's RPS.
"""

from __future__ import annotations

import copy
from collections import deque

from sureframe.media.bitstream.base import (
    CLOSED_GOP,
    RANDOM_ACCESS,
    Bits,
    BitstreamError,
    CodedFrame,
    IndexUnreliable,
)
from sureframe.media.bitstream.hevc import Hevc, Sps

_MOST_REFERENCES = 16


def _parse_rps(bits: Bits, *, is_first: bool) -> list[int]:
    """Parse st_ref_pic_set(): the POC of each picture in the RPS, relative to the current picture."""
    if not is_first and bits.read(1):  # inter_ref_pic_set_prediction_flag
        raise IndexUnreliable("a reference set is predicted from another")
    offsets = []
    counts = (bits.read_ue(), bits.read_ue())  # num_negative_pics, num_positive_pics
    if sum(counts) > _MOST_REFERENCES:
        raise BitstreamError("a reference set is impossibly large")
    for sign, count in zip((-1, 1), counts, strict=True):
        offset = 0
        for _ in range(count):
            offset += sign * (bits.read_ue() + 1)  # delta_poc_s0_minus1 or delta_poc_s1_minus1
            offsets.append(offset)
            # FFmpeg fails without any picture of the RPS, even one that is kept only for later pictures.
            bits.read(1)  # used_by_curr_pic_s0_flag or used_by_curr_pic_s1_flag
    return offsets


def _parse_sps_rps_list(sps: Sps) -> list[list[int]]:
    """The short-term RPSs that the SPS lists."""
    bits = copy.copy(sps.rest)
    layers = 1
    if bits.read(1):  # sps_sub_layer_ordering_info_present_flag
        layers = sps.top_layer + 1
    # sps_max_dec_pic_buffering_minus1, sps_max_num_reorder_pics and sps_max_latency_increase_plus1 for each layer,
    # then the six fields from log2_min_luma_coding_block_size_minus3 to max_transform_hierarchy_depth_intra
    for _ in range(3 * layers + 6):
        bits.read_ue()
    if bits.read(1) and bits.read(1):  # scaling_list_enabled_flag, sps_scaling_list_data_present_flag
        raise IndexUnreliable("the reference sets lie behind scaling lists")
    if bits.read(3) & 1:  # amp_enabled_flag, sample_adaptive_offset_enabled_flag, pcm_enabled_flag
        bits.read(8)  # pcm_sample_bit_depth_luma_minus1, pcm_sample_bit_depth_chroma_minus1
        bits.read_ue()  # log2_min_pcm_luma_coding_block_size_minus3
        bits.read_ue()  # log2_diff_max_min_pcm_luma_coding_block_size
        bits.read(1)  # pcm_loop_filter_disabled_flag
    count = bits.read_ue()  # num_short_term_ref_pic_sets
    sets = [_parse_rps(bits, is_first=not number) for number in range(count)]
    if bits.read(1):  # long_term_ref_pics_present_flag
        raise IndexUnreliable("the stream has long-term references")
    return sets


class HevcReferences(Hevc):
    """Finds each picture's references. Pictures are named by their display order key, which extends the POC."""

    header_bytes = 64

    def __init__(self, extradata: bytes) -> None:
        self._rps_lists: dict[Sps, list[list[int]]] = {}
        self._anchors: deque[int] = deque(maxlen=64)
        self.dpb: set[int] = set()
        super().__init__(extradata)

    def coded_frames(self, data: bytes) -> list[CodedFrame]:
        flags, order = self.read(data)
        if self.has_layers:
            raise IndexUnreliable("the stream has a further view or an alpha layer")
        bits, sps = self.header
        if sps not in self._rps_lists:
            self._rps_lists[sps] = _parse_sps_rps_list(sps)
        rps_list = self._rps_lists[sps]
        reads = set()
        if not flags & CLOSED_GOP:
            chosen = None
            if bits.read(1):  # short_term_ref_pic_set_sps_flag
                chosen = bits.read((len(rps_list) - 1).bit_length())  # short_term_ref_pic_set_idx
            if chosen is not None and chosen >= len(rps_list):
                raise BitstreamError("a picture names a reference set that isn't listed")
            if chosen is None:
                offsets = _parse_rps(bits, is_first=not rps_list)
            else:
                offsets = rps_list[chosen]
            reads = {order + offset for offset in offsets}
            reads |= self._needed_anchor(order, reads, 1 << sps.poc_bits)
        if self._anchor == order - self._poc_base:
            self._anchors.appendleft(order)
        self.dpb = {order, *reads, *list(self._anchors)[:1]}
        return [CodedFrame(reads, {order}, essential=bool(flags & RANDOM_ACCESS) or self.sets_state)]

    def _needed_anchor(self, order: int, reads: set[int], wrap: int) -> set[int]:
        """The latest anchor (prevTid0Pic), unless ``reads`` holds one within half the POC range.

        A decoder extends the POC from the last anchor that it decoded, so a near one must not be skipped.
        """
        for anchor in self._anchors:
            if 2 * abs(order - anchor) >= wrap:
                break
            if anchor in reads:
                return set()
        return set(list(self._anchors)[:1])
