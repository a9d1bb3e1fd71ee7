"""``BucketSampler``, and the sizes and lengths that it sorts rows by."""
