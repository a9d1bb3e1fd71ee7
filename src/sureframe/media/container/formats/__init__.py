"""Follows each container's own structure, where FFmpeg says too little."""
