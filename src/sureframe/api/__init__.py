"""``Decoder``, ``Clip`` and ``Batch``, which add torch to the engine."""
