"""What a scan or a training run found, in forms that people can act on."""
